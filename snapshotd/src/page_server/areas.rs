//! Where a memory file lies in a VMM.

use std::io;
use std::ops::Range;

use quickmatch_mmtemplate::{HUGE_PAGES, PAGE_SIZE};
use quickmatch_protocol::greeting::Area;

const PAGE: u64 = PAGE_SIZE as u64;

/// The areas of a greeting: one or more, which all lie in the file, in whole units.
pub struct Areas {
    areas: Vec<Area>,
    /// The pages that must be supplied together: one, or those of a huge page.
    pub unit: u32,
}

impl Areas {
    pub fn new(areas: Vec<Area>, file_pages: u32) -> io::Result<Self> {
        let unit = areas.first().map_or(0, |area| area.page_size);
        if ![PAGE, u64::from(HUGE_PAGES) * PAGE].contains(&unit) {
            return Err(io::Error::other("its pages are not of 4 KiB or of 2 MiB"));
        }
        let bytes = u64::from(file_pages) * PAGE;
        for &Area { address, size, offset, page_size } in &areas {
            if page_size != unit
                || size == 0
                || [address, size, offset].iter().any(|it| it % unit != 0)
            {
                return Err(io::Error::other("its memory is not in whole pages of one size"));
            }
            if offset.checked_add(size).is_none_or(|end| end > bytes)
                || address.checked_add(size).is_none()
            {
                return Err(io::Error::other(format!(
                    "it has memory beyond the template's {bytes} bytes"
                )));
            }
        }
        Ok(Self { areas, unit: (unit / PAGE) as u32 })
    }

    /// The pages of the file that lie at `addresses`.
    pub fn pages_at(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<u32>> {
        self.areas.iter().filter_map(move |area| {
            let into =
                |address: u64| address.saturating_sub(area.address).min(area.size) + area.offset;
            let (start, end) = (into(addresses.start), into(addresses.end));
            (start < end).then(|| (start / PAGE) as u32..end.div_ceil(PAGE) as u32)
        })
    }

    /// A page of the file that begins a unit of the VMM's memory.
    pub fn first_page(&self) -> u32 {
        (self.areas[0].offset / PAGE) as u32
    }

    /// The address of a page of the file.
    pub fn address_of(&self, page: u32) -> Option<u64> {
        self.areas.iter().find_map(|area| {
            let into = (u64::from(page) * PAGE).checked_sub(area.offset)?;
            (into < area.size).then(|| area.address + into)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn word() -> impl Strategy<Value = u64> {
        prop_oneof![8 => (0..8u64).prop_map(|pages| pages * PAGE), 1 => Just(u64::MAX - PAGE + 1), 1 => any::<u64>()]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_greeting_leads_outside_the_file(words in prop::collection::vec([word(), word(), word()], 0..3), from in word(), to in word()) {
            let all = words.iter().map(|&[address, size, offset]| Area { address, size, offset, page_size: PAGE });
            if let Ok(areas) = Areas::new(all.collect(), 10) {
                for page in areas.pages_at(from..to).flatten() {
                    prop_assert!(page < 10 && areas.address_of(page).is_some());
                }
            }
        }
    }
}
