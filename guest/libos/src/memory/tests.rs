use std::rc::Rc;

use proptest::prelude::*;

use super::*;
use crate::Errno;
use crate::simulator::{Simulator, seeded};

/// The model's pages straddle a boundary between page tables.
const PAGES: usize = 48;
const BASE: usize = (1 << 30) - 20 * PAGE_SIZE;

#[derive(Clone, Debug)]
enum Step {
    Map(u32),
    Unmap,
    Protect(u32),
    Discard,
    Write(u8),
    Move(usize),
    /// Moves what it can onto huge pages.
    Settle,
}

fn steps() -> impl Strategy<Value = Vec<(usize, usize, Step)>> {
    let step = prop_oneof![
        3 => (0..4u32).prop_map(Step::Map),
        1 => Just(Step::Unmap),
        1 => (0..4u32).prop_map(Step::Protect),
        1 => Just(Step::Discard),
        1 => Just(Step::Settle),
        4 => (1..255u8).prop_map(Step::Write),
        2 => (0..PAGES - 12).prop_map(Step::Move),
    ];
    prop::collection::vec((0..PAGES - 12, 1..12usize, step), 0..60)
}

fn at(page: usize) -> usize {
    BASE + page * PAGE_SIZE
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_address_space_acts_like_an_array_of_pages_and_leaks_nothing(steps in steps()) {
        let machine = Simulator::new();
        let physical = machine.physical();
        let space = AddressSpace::new(physical.clone()).unwrap();
        let mut model: [Option<(Protection, u8)>; PAGES] = [None; PAGES];
        // Data on both sides, so that each half of the model can lie in a huge page.
        for range in [BASE - 64 * PAGE_SIZE..BASE, at(PAGES)..at(PAGES + 64)] {
            space.map(range, Area::anonymous(Protection::DATA)).unwrap();
        }
        for (first, count, step) in steps {
            let (range, part) = (at(first)..at(first + count), &mut model[first..first + count]);
            let whole = part.iter().all(Option::is_some);
            match step {
                Step::Map(bits) => {
                    space.map(range, Area::anonymous(Protection::from_bits(bits))).unwrap();
                    part.fill(Some((Protection::from_bits(bits), 0)));
                }
                Step::Unmap => {
                    space.unmap(range).unwrap();
                    part.fill(None);
                }
                Step::Protect(bits) => {
                    let new = Protection::from_bits(bits);
                    prop_assert_eq!(space.protect(range, new).is_ok(), whole);
                    part.iter_mut().flatten().filter(|_| whole).for_each(|page| page.0 = new);
                }
                Step::Discard => {
                    prop_assert_eq!(space.discard(range).is_ok(), whole);
                    part.iter_mut().flatten().filter(|_| whole).for_each(|page| page.1 = 0);
                }
                Step::Write(value) => {
                    let page = part[0].as_mut().filter(|page| page.0.write);
                    prop_assert_eq!(space.write(range.start, &value).is_ok(), page.is_some());
                    page.into_iter().for_each(|page| page.1 = value);
                }
                Step::Move(to) if to.abs_diff(first) >= count => {
                    let one_area = whole && part.iter().all(|p| p.unwrap().0 == part[0].unwrap().0);
                    prop_assert_eq!(space.remap(range, at(to)..at(to + count)).is_ok(), one_area);
                    if one_area {
                        model.copy_within(first..first + count, to);
                        model[first..first + count].fill(None);
                    }
                }
                Step::Move(_) => {}
                Step::Settle => {
                    // A huge page makes its holes readable, so the model first fills them.
                    for page in (0..PAGES).filter(|&page| model[page].is_none()).collect::<Vec<_>>() {
                        space.map(at(page)..at(page + 1), Area::anonymous(Protection::DATA)).unwrap();
                        model[page] = Some((Protection::DATA, 0));
                    }
                    space.use_huge_pages();
                }
            }
            for (page, expected) in model.iter().enumerate() {
                let readable = expected.filter(|page| page.0.read).map(|page| page.1);
                prop_assert_eq!(space.read::<u8>(at(page)), readable.ok_or(Errno::EFAULT));
            }
        }
        drop(space);
        prop_assert_eq!(physical.free_frames(), physical.total_frames());
        physical.scrub();
        prop_assert!(!machine.holds_data());
    }
}

fn space() -> (Rc<Physical>, AddressSpace) {
    let physical = Simulator::new().physical();
    (physical.clone(), AddressSpace::new(physical).unwrap())
}

#[test]
fn a_shared_mapping_writes_to_its_file_and_a_private_one_does_not() {
    let (physical, space) = space();
    let file = Pages::new(physical, 0);
    file.write(0, &mut &b"old"[..]).unwrap();
    let private = Area::private(Backing::Memory(file.clone()), 0, Protection::from_bits(1));
    let shared = Area { shared: true, protection: Protection::DATA, ..private.clone() };
    space.map(at(0)..at(1), private).unwrap();
    space.map(at(1)..at(3), shared).unwrap();

    space.write(at(1), b"new").unwrap();
    assert_eq!(space.read(at(0)), Ok(*b"new"));
    space.protect(at(0)..at(1), Protection::DATA).unwrap();
    space.write(at(0), b"own").unwrap();

    let mut contents = Vec::new();
    file.read(0, &mut contents).unwrap();
    assert_eq!((&contents[..], space.read(at(0))), (&b"new"[..], Ok(*b"own")));
    assert_eq!(space.fault(at(2), Access::Read), Err(Violation::PastEndOfFile));
}

#[test]
fn data_stays_on_a_huge_page_until_a_mapping_in_it_changes() {
    let machine = Simulator::new();
    let space = AddressSpace::new(machine.physical()).unwrap();
    let is_huge = |page| space.read::<u8>(at(page)).is_ok() && machine.leaf(at(page)).unwrap().1;
    space.map(at(20)..at(120), Area::anonymous(Protection::DATA)).unwrap();
    space.write(at(30), b"kept").unwrap();
    space.use_huge_pages();
    space.protect(at(20)..at(21), Protection::DATA).unwrap();
    assert!(is_huge(30));

    space.protect(at(20)..at(21), Protection::from_bits(1)).unwrap();
    space.use_huge_pages();
    assert!(!is_huge(30));
    assert_eq!(space.write(at(20), &1u8), Err(Errno::EFAULT));
    assert_eq!(space.read(at(30)), Ok(*b"kept"));
}

#[test]
fn a_large_reservation_takes_frames_only_where_it_is_touched() {
    let (physical, space) = space();
    let range = space.place(0, 1 << 40, Zone::Data).unwrap();
    space.map(range.clone(), Area::anonymous(Protection::DATA)).unwrap();
    assert_eq!(physical.free_frames(), physical.total_frames());
    space.write(range.start + (1 << 39), &1u8).unwrap();
    assert_eq!(physical.total_frames() - physical.free_frames(), 16);
}

#[test]
fn every_frame_can_be_used_before_memory_is_exhausted() {
    let (physical, space) = space();
    let range = space.place(0, 64 * MIB, Zone::Data).unwrap();
    space.map(range.clone(), Area::anonymous(Protection::DATA)).unwrap();
    let written = range.step_by(PAGE_SIZE).take_while(|&at| space.write(at, &1u8).is_ok());
    assert_eq!(written.count(), physical.total_frames());
    assert!(physical.is_exhausted());
}

#[test]
fn a_full_file_leaves_the_program_memory_to_go_on() {
    let (physical, _space) = space();
    let file = Pages::new(physical.clone(), 0);
    assert_eq!(file.write(0, &mut &vec![1; 17 * MIB][..]), Err(Errno::ENOSPC));
    assert_eq!((file.len(), physical.is_exhausted()), (12 * MIB, false));
}

#[test]
fn a_file_that_shrinks_and_grows_has_zeros_where_it_was_cut() {
    let file = Pages::new(space().0, 0);
    file.write(0, &mut &[7; 9000][..]).unwrap();
    file.resize(10).and(file.resize(9000)).unwrap();
    let mut contents = Vec::new();
    file.read(0, &mut contents).unwrap();
    assert_eq!(contents, [vec![7; 10], vec![0; 8990]].concat());
}
