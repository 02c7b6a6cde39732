//! The two readers of the sandbox protocol agree however the stream is cut, and a message that is
//! understood means the same when it is sent on.
#![no_main]

use dago_wire::sandbox::{Ask, Decoder, Frame, Opening, Tell, encode, parse, read_one};

macro_rules! round_trip {
    ($body:expr, $kind:ty) => {
        if let Ok(message) = parse::<$kind>($body) {
            parse::<$kind>(&encode(0, &message).unwrap()[9..]).unwrap();
        }
    };
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&step, stream)) = input.split_first() else { return };
    let (mut decoder, mut whole) = (Decoder::default(), stream);
    for mut piece in stream.chunks(usize::from(step) + 1) {
        while decoder.read(&mut piece).unwrap() > 0 {
            while decoder.has_frame() {
                let Ok(Some((channel, frame))) = decoder.frame() else {
                    return assert!(read_one(&mut whole).is_err());
                };
                let mut again = Vec::new();
                frame.encode(channel, &mut again);
                assert_eq!(read_one(&mut whole).unwrap(), Some(again));
                if let Frame::Message(body) = frame {
                    round_trip!(body, Opening);
                    round_trip!(body, Ask);
                    round_trip!(body, Tell);
                }
            }
        }
    }
    assert!(!matches!(read_one(&mut whole), Ok(Some(_))));
});
