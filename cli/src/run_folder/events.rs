//! TensorBoard's event files: TFRecord frames around `Event` protocol buffers, of which scalars need a few fields.

use super::Record;

// A field's key is its number, times 8, plus its wire type.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SIMPLE: u8 = 2 << 3 | 5;

/// What a file starts with.
pub fn header() -> Vec<u8> {
    frame(&sized(EVENT_FILE_VERSION, b"brain.Event:2"))
}

pub fn encode(record: &Record) -> Vec<u8> {
    let (time, scalars): (_, Vec<(String, f32)>) = match record {
        Record::Step(step) => {
            let own = [
                ("loss/total", step.loss),
                ("train/lr", step.lr),
                ("train/images_per_s", step.images_per_s as f32),
                ("train/peak_reserved_gib", step.peak_reserved_gib as f32),
            ];
            let losses = step.losses.iter().map(|(name, &value)| (format!("loss/{name}"), value));
            (step.time, own.into_iter().map(|(tag, value)| (tag.into(), value)).chain(losses).collect())
        }
        Record::Score(score) => {
            let aps = score.named().into_iter().filter_map(|(name, ap)| Some((format!("ap/{name}"), ap? as f32)));
            (score.time, aps.collect())
        }
        Record::Skip(_) => return Vec::new(),
    };
    let value = |(tag, value): (String, f32)| {
        sized(SUMMARY_VALUE, &[&sized(VALUE_TAG, tag.as_bytes())[..], &[VALUE_SIMPLE], &value.to_le_bytes()].concat())
    };
    let summary = sized(EVENT_SUMMARY, &scalars.into_iter().flat_map(value).collect::<Vec<_>>());
    frame(&[&[EVENT_WALL_TIME][..], &time.to_le_bytes(), &[EVENT_STEP], &varint(record.step()), &summary].concat())
}

fn sized(key: u8, bytes: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(bytes.len()), bytes].concat()
}

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn frame(event: &[u8]) -> Vec<u8> {
    let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), event, &checksum(event)].concat()
}
