//! A query from the jail gets a reply that fits a packet, or none.
#![no_main]

use dago_wire::dns::{Answer, Question};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    let Some(question) = Question::parse(packet) else { return };
    for answer in [Answer::NoSuchName, Answer::Nothing, Answer::Address([1, 2, 3, 4].into())] {
        let reply = question.reply(answer);
        assert!(reply.len() <= 512 && reply[..2] == packet[..2]);
    }
});
