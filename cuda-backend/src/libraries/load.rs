//! Loads a library by its versioned name, and binds its functions.
//!
//! cudarc gives the types only. It would ask for the unversioned name first, which may be any version.

use std::{
    ffi::{CStr, CString, OsStr, c_void},
    mem::{self, MaybeUninit},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr::NonNull,
};

use super::{Fault, folders};

/// Declares a library's functions as its header does. They may be called once the `bind` that it defines has succeeded.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        fn bind(library: &super::load::Opened) -> Result<(), super::Fault> {
            // SAFETY: each has the type that the header gives it.
            let functions = unsafe { Functions { $($name: library.function(stringify!($name))?,)* } };
            FUNCTIONS.get_or_init(|| functions);
            Ok(())
        }

        $(
            #[allow(non_snake_case, clippy::too_many_arguments)]
            pub(crate) unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps to the C function's terms.
                unsafe { (FUNCTIONS.get().expect("the library is loaded before its use").$name)($($argument),*) }
            }
        )*
    };
}
pub(super) use functions;

/// A library that stays loaded for good.
pub(super) struct Opened(NonNull<c_void>);

impl Opened {
    /// # Safety
    /// `F` is a pointer to a function of this one's type.
    pub unsafe fn function<F>(&self, name: &str) -> Result<F, Fault> {
        let address = self.address(name).ok_or_else(|| format!("is unusable: it has no {name}"))?;
        // SAFETY: the caller vouches for the type.
        Ok(unsafe { mem::transmute_copy(&address) })
    }

    /// The file that holds this function.
    pub fn file_with(&self, function: &str) -> Option<PathBuf> {
        file_of(self.address(function)?.as_ptr())
    }

    fn address(&self, name: &str) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        // SAFETY: the library is loaded, and the name ends in a zero.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

/// Loads the first of these files that is found. If none loads, it says why the first that exists did not.
pub(super) fn first_of(names: &[String]) -> Result<Opened, Fault> {
    // A bare name is the system's to find.
    let folders = [&folders::before_the_system()[..], &[PathBuf::new()], folders::all()].concat();
    let mut first_failure = None;
    for path in folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))) {
        match load(&path) {
            Ok(Some(library)) => return Ok(library),
            Ok(None) => {}
            Err(cause) => first_failure = first_failure.or(Some(format!("does not load: {cause}"))),
        }
    }
    Err(first_failure.unwrap_or_else(|| format!("was not found ({})", names.join(" or "))))
}

/// `None` if there is no such file.
pub(super) fn load(path: &Path) -> Result<Option<Opened>, String> {
    let text = CString::new(path.as_os_str().as_bytes()).map_err(|cause| cause.to_string())?;
    // SAFETY: the string ends in a zero, and NVIDIA's libraries may be loaded at any time.
    if let Some(handle) = NonNull::new(unsafe { libc::dlopen(text.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }) {
        return Ok(Some(Opened(handle)));
    }
    // SAFETY: after a failure there is a message, which lives until this thread's next call.
    let cause = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned();
    // Only the message tells a missing file from a broken one, or from one that needs a missing file.
    if cause.starts_with(&format!("{}: cannot open", path.display())) { Ok(None) } else { Err(cause) }
}

/// The file of the loaded library that holds this address.
pub(super) fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: any address may be asked about. On success `info` is filled, and its name lives as long as the library.
    let name = unsafe {
        let name = (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fname)?;
        (!name.is_null()).then(|| CStr::from_ptr(name))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
