//! Where a file's bytes come from.

use std::ops::Range;

use crate::error::{Error, Result};

/// A file's bytes, which several threads can read at once. Implement it for a checkpoint or a
/// weights file that has no path and is not in this program's memory.
pub trait Source: Send + Sync {
    /// The number of bytes.
    fn size(&self) -> u64;
    /// Whether two reads of one range can give different bytes.
    fn can_change(&self) -> bool;
    /// Fails if there is a sign that it has been written to since it was opened.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }
    /// The bytes of `range`, which is within the size. `buffer` holds them if they must be copied.
    fn read<'a>(&'a self, range: Range<u64>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]>;
}

/// `what` is the operation that has noticed.
pub(crate) fn changed(what: String) -> Error {
    let cause = std::io::Error::other("the file has changed since it was opened; open it again");
    Error::Io { what, cause }
}

pub(crate) struct InMemory<T>(pub T);

impl<T: AsRef<[u8]> + Send + Sync> Source for InMemory<T> {
    fn size(&self) -> u64 {
        self.0.as_ref().len() as u64
    }

    fn can_change(&self) -> bool {
        false
    }

    fn read<'a>(&'a self, range: Range<u64>, _: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        Ok(&self.0.as_ref()[range.start as usize..range.end as usize])
    }
}
