//! cuDNN's handle and its back-end descriptors, as owning types. cuDNN must have been loaded.

use std::{ffi::CStr, fmt, ptr};

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Attribute, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind, cudnnStatus_t as Status,
};
use ebbtide_device::Error;

use crate::{libraries::cudnn, stream::Stream};

/// A call that cuDNN turned down, with its explanation.
#[derive(Debug)]
pub(crate) struct CudnnError {
    status: Status,
    message: String,
}

pub(crate) type CudnnResult<T> = Result<T, CudnnError>;

impl CudnnError {
    /// Whether cuDNN declined before it did anything, so that another engine may be tried.
    pub fn is_unsupported(&self) -> bool {
        // The thousands of a status are its category.
        self.status as u32 / 1000 == Status::CUDNN_STATUS_NOT_SUPPORTED as u32 / 1000
    }
}

impl fmt::Display for CudnnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<CudnnError> for Error {
    fn from(failure: CudnnError) -> Self {
        Self::Driver(failure.message)
    }
}

fn check(status: Status, call: fmt::Arguments<'_>) -> CudnnResult<()> {
    if status == Status::CUDNN_STATUS_SUCCESS {
        return Ok(());
    }
    Err(CudnnError { status, message: format!("{call} failed with {status:?}: {}", last_error()) })
}

/// cuDNN's words for the last thing that went wrong on this thread.
pub(crate) fn last_error() -> String {
    let mut text = [0_u8; 1024];
    // SAFETY: it writes no more than the length that it is given.
    unsafe { cudnn::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len()) };
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

/// cuDNN's state for one stream.
pub(crate) struct Handle(sys::cudnnHandle_t);

// SAFETY: any thread may use a handle, one at a time.
unsafe impl Send for Handle {}

impl Handle {
    /// The stream must outlive it.
    pub fn new(stream: &Stream) -> CudnnResult<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one pointer.
        check(unsafe { cudnn::cudnnCreate(&mut raw) }, format_args!("cudnnCreate"))?;
        let handle = Self(raw);
        handle.set_stream(stream).map(|()| handle)
    }

    /// Lets `work` enqueue on `stream`, and then goes back to its `own`.
    pub fn on_stream(&self, stream: &Stream, own: &Stream, work: impl FnOnce() -> CudnnResult<()>) -> CudnnResult<()> {
        if stream.raw() == own.raw() {
            return work();
        }
        self.set_stream(stream).and_then(|()| work()).and(self.set_stream(own))
    }

    fn set_stream(&self, stream: &Stream) -> CudnnResult<()> {
        // SAFETY: both are alive, and the runtime's streams are the driver's.
        check(unsafe { cudnn::cudnnSetStream(self.0, stream.raw().cast()) }, format_args!("cudnnSetStream"))
    }

    pub fn raw(&self) -> sys::cudnnHandle_t {
        self.0
    }

    /// # Safety
    /// The pack holds the addresses of tensors as the plan describes them, and of the workspace that it needs.
    pub unsafe fn execute(&self, plan: &Descriptor, pack: &Descriptor) -> CudnnResult<()> {
        // SAFETY: the caller vouches for the addresses.
        check(unsafe { cudnn::cudnnBackendExecute(self.0, plan.0, pack.0) }, format_args!("cudnnBackendExecute"))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { cudnn::cudnnDestroy(self.0) };
    }
}

/// A type that is laid out as cuDNN lays out the values of `TYPE`.
pub(crate) trait Value {
    const TYPE: Type;
}

/// A value that cuDNN may write: any bits that it gives are valid.
pub(crate) trait Readable: Value {}

/// An address on the card.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Pointer(pub u64);

/// Notes are numbers here, not enums, because a newer cuDNN has more of them.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct NumericalNote(pub u32);

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct BehaviorNote(pub u32);

macro_rules! values {
    ($($value:ty => $name:ident,)*) => {$(
        impl Value for $value {
            const TYPE: Type = Type::$name;
        }
    )*};
}
values! {
    bool => CUDNN_TYPE_BOOLEAN,
    u8 => CUDNN_TYPE_CHAR,
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    f64 => CUDNN_TYPE_DOUBLE,
    Pointer => CUDNN_TYPE_VOID_PTR,
    Descriptor => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    NumericalNote => CUDNN_TYPE_NUMERICAL_NOTE,
    BehaviorNote => CUDNN_TYPE_BEHAVIOR_NOTE,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    sys::cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    sys::cudnnNanPropagation_t => CUDNN_TYPE_NAN_PROPOGATION,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

impl Readable for i64 {}
impl Readable for NumericalNote {}
impl Readable for BehaviorNote {}
// cuDNN fills in descriptors that it is given, and leaves their pointers as they are.
impl Readable for Descriptor {}

/// Any object of the graph API. Its attributes are set, it is finalised, and from then on it is only read.
#[repr(transparent)]
pub(crate) struct Descriptor(sys::cudnnBackendDescriptor_t);

// SAFETY: a descriptor is host memory that belongs to no thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    pub fn new(kind: Kind) -> CudnnResult<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one pointer.
        check(unsafe { cudnn::cudnnBackendCreateDescriptor(kind, &mut raw) }, format_args!("creating a {kind:?}"))?;
        Ok(Self(raw))
    }

    pub fn with<T: Value>(self, attribute: Attribute, value: &T) -> CudnnResult<Self> {
        self.with_all(attribute, std::slice::from_ref(value))
    }

    pub fn with_all<T: Value>(self, attribute: Attribute, values: &[T]) -> CudnnResult<Self> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: there are `count` values of the stated type.
        let status = unsafe { cudnn::cudnnBackendSetAttribute(self.0, attribute, T::TYPE, count, values) };
        check(status, format_args!("setting {attribute:?}")).map(|()| self)
    }

    /// `what` names it if cuDNN refuses.
    pub fn finalize(self, what: &str) -> CudnnResult<Self> {
        // SAFETY: the descriptor is alive.
        check(unsafe { cudnn::cudnnBackendFinalize(self.0) }, format_args!("cudnnBackendFinalize of {what}"))?;
        Ok(self)
    }

    /// Reads an attribute into `values`, and gives how many it has. With no room, it only counts.
    pub fn read<T: Readable>(&self, attribute: Attribute, values: &mut [T]) -> CudnnResult<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        let values = if values.is_empty() { ptr::null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: there is room for `room` values of the stated type.
        let status = unsafe { cudnn::cudnnBackendGetAttribute(self.0, attribute, T::TYPE, room, &mut count, values) };
        check(status, format_args!("reading {attribute:?}")).map(|()| count as usize)
    }

    /// All values of an attribute. `blank` makes the room for one.
    pub fn read_all<T: Readable>(
        &self,
        attribute: Attribute,
        blank: impl Fn() -> CudnnResult<T>,
    ) -> CudnnResult<Vec<T>> {
        let most = self.read::<T>(attribute, &mut [])?;
        let mut values = (0..most).map(|_| blank()).collect::<CudnnResult<Vec<_>>>()?;
        let count = self.read(attribute, &mut values)?;
        values.truncate(count);
        Ok(values)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { cudnn::cudnnBackendDestroyDescriptor(self.0) };
    }
}
