//! gzip and zstd streams. They may have several members, and bsdtar pads them with zeros when it
//! writes to a pipe, which the crates' readers for several members take for damage.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

#[derive(Clone, Copy)]
pub struct Bounds {
    /// The largest zstd window, as a power of two.
    pub window_log: u32,
    /// Each costs a new decoder, however short it is.
    pub members: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Gzip,
    Zstd,
}

impl Format {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // `pzstd` opens with a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

enum Member<R: BufRead> {
    Gzip(Box<GzDecoder<R>>),
    Zstd(zstd::Decoder<'static, R>),
}

pub struct Decoder<R: BufRead> {
    format: Format,
    bounds: Bounds,
    member: Option<Member<R>>,
    members: u32,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(format: Format, bounds: Bounds, input: R) -> io::Result<Self> {
        let mut decoder = Self { format, bounds, member: None, members: 0 };
        decoder.open_next(input).map(|()| decoder)
    }

    fn open_next(&mut self, mut input: R) -> io::Result<()> {
        if input.fill_buf()?.first().is_none_or(|&byte| byte == 0) {
            return skip_padding(input);
        }
        self.members += 1;
        let most = self.bounds.members;
        if self.members > most {
            return Err(io::Error::other(format!("it is compressed in over {most} parts")));
        }
        self.member = Some(match self.format {
            Format::Gzip => Member::Gzip(Box::new(GzDecoder::new(input))),
            Format::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(self.bounds.window_log)?;
                Member::Zstd(decoder)
            }
        });
        Ok(())
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = match &mut self.member {
                Some(Member::Gzip(decoder)) => decoder.read(buffer)?,
                Some(Member::Zstd(decoder)) => decoder.read(buffer)?,
                None => 0,
            };
            match self.member.take_if(|_| count == 0 && !buffer.is_empty()) {
                Some(Member::Gzip(decoder)) => self.open_next(decoder.into_inner())?,
                Some(Member::Zstd(decoder)) => self.open_next(decoder.finish())?,
                None => return Ok(count),
            }
        }
    }
}

fn skip_padding(mut input: impl BufRead) -> io::Result<()> {
    loop {
        let length = match input.fill_buf()? {
            [] => return Ok(()),
            zeros if zeros.iter().all(|&byte| byte == 0) => zeros.len(),
            _ => return Err(io::Error::other("more follows the compressed data")),
        };
        input.consume(length);
    }
}
