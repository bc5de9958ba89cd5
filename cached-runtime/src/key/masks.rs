//! Finds out whether a key part's `Debug` output hides something.

use std::any::type_name;
use std::ops::Range;

use serde::Serialize;

use crate::walk::{Atom, Group, Sink, Unwalkable, walk};

/// How `Debug` impls commonly show that they leave something out.
const MASKS: [&str; 8] =
    ["***", "•••", " .. }", "..)", "redacted", "<hidden>", "[filtered]", "<secret>"];

/// Whether `shown`, which is the `Debug` output of `value`, has a mask outside the value's own text.
pub(super) fn is_masked<T: Serialize + ?Sized>(value: &T, shown: &str) -> bool {
    if !has_mask(shown) {
        return false;
    }
    let start = std::ptr::from_ref(value).addr();
    let memory = start..start + size_of_val(value);
    let mut rest = WithoutOwnText { memory, is_in_own_text: false, shown: shown.into() };
    walk(value, &mut rest).is_err() || has_mask(&rest.shown)
}

fn has_mask(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    MASKS.iter().any(|mask| text.contains(mask))
}

/// Takes each string field out of `shown`. A string that lies in the value's own memory is data.
/// Any other may be a mask that `Serialize` has made.
struct WithoutOwnText {
    memory: Range<usize>,
    is_in_own_text: bool,
    shown: String,
}

impl Sink for WithoutOwnText {
    type Frame = ();

    fn enter<T: ?Sized>(&mut self, value: &T) -> Result<usize, Unwalkable> {
        let is_string = [type_name::<String>(), type_name::<&str>()].contains(&type_name::<T>());
        self.is_in_own_text = is_string && self.memory.contains(&std::ptr::from_ref(value).addr());
        Ok(0)
    }

    fn atom(&mut self, atom: Atom<'_>) {
        if let Atom::Text(text) = atom
            && self.is_in_own_text
        {
            self.shown = self.shown.replacen(&format!("{text:?}"), "", 1);
        }
    }

    fn open(&mut self, _: Group) {}
    fn end_item(&mut self, (): &mut ()) {}
    fn close(&mut self, (): ()) {}
}
