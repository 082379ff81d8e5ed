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

/// A space that is in a template.
fn settled(machine: &'static Simulator) -> (Rc<Physical>, AddressSpace) {
    let physical = machine.physical();
    let space = AddressSpace::new(physical.clone()).unwrap();
    space.start_heap(MIB);
    space.settle(false);
    (physical, space)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn whatever_is_mapped_over_holes_acts_like_an_array_of_pages(steps in steps()) {
        let machine = Simulator::new();
        let (physical, space) = settled(machine);
        let (mut model, mut children) = ([None::<(Protection, u8)>; PAGES], Vec::new());
        for (first, count, step) in steps {
            let (range, part) = (at(first)..at(first + count), &mut model[first..first + count]);
            let is_data = part.iter().all(|page| page.is_some_and(|page| page.0.write && !page.0.execute));
            match step {
                Step::Map(bits) => {
                    // Mostly data, which keeps the huge pages whole.
                    let protection = Protection::from_bits(if bits == 0 { 1 } else { 3 });
                    space.map(range, Area::anonymous(protection)).unwrap();
                    part.fill(Some((protection, 0)));
                }
                Step::Unmap => space.unmap(range).map(|()| part.fill(None)).unwrap(),
                Step::Protect(0) => space.close_holes(),
                Step::Discard if space.discard(range.clone()).is_ok() => {
                    part.iter_mut().flatten().for_each(|page| page.1 = 0);
                }
                Step::Write(value) => {
                    for (page, address) in part.iter_mut().zip(range.step_by(PAGE_SIZE)) {
                        if let Some((Protection::DATA, byte)) = page {
                            *byte = space.write(address, &value).map(|()| value).unwrap();
                        }
                    }
                }
                Step::Move(to) if to.abs_diff(first) >= count && is_data => {
                    space.remap(range, at(to)..at(to + count)).unwrap();
                    model.copy_within(first..first + count, to);
                    model[first..first + count].fill(None);
                }
                Step::Settle => children = vec![(space.fork().unwrap(), model)],
                _ => {}
            }
            // As the host may, to any frame that is said to be stale.
            physical.scrub();
            for (space, model) in children.iter().map(|it| (&it.0, &it.1)).chain([(&space, &model)]) {
                for (page, (_, byte)) in (0..).zip(model).filter_map(|(at, it)| Some((at, (*it)?))) {
                    prop_assert_eq!(space.read::<u8>(at(page)), Ok(byte));
                }
            }
        }
        drop((space, children));
        prop_assert_eq!(physical.free_frames(), physical.total_frames());
    }
}

#[test]
fn a_block_that_is_unmapped_and_mapped_again_stays_on_its_huge_page_and_is_zero() {
    let machine = Simulator::new();
    let (physical, space) = settled(machine);
    for _ in 0..2 {
        space.map(at(20)..at(120), Area::anonymous(Protection::DATA)).unwrap();
        assert_eq!((space.read(at(30)), machine.leaf(at(30)).unwrap().1), (Ok([0; 4]), true));
        space.write(at(30), b"gone").and(space.unmap(at(20)..at(120))).unwrap();
    }
    assert_eq!(physical.peak_mib(), 2, "the heap's MiB and the block count, and no hole does");
}

#[test]
fn holes_are_recalled_when_memory_runs_low_and_then_every_frame_can_be_used() {
    let (physical, space) = settled(Simulator::new());
    space.map(at(20)..at(21), Area::anonymous(Protection::DATA)).unwrap();
    let mut taken = 0;
    while physical.allocate().is_ok() {
        taken += 1;
        physical.recalls_holes().then(|| space.close_holes());
    }
    assert_eq!(taken + space.resident(), physical.total_frames());
    assert!(space.resident() <= MIB / PAGE_SIZE + 1);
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

#[test]
fn neither_a_threads_stack_nor_the_lowest_addresses_take_a_huge_page() {
    let machine = Simulator::new();
    let (_, space) = settled(machine);
    let stack = space.place(0, 8 * MIB, Zone::Other).unwrap();
    space.map(stack.clone(), Area::anonymous(Protection::from_bits(0))).unwrap();
    space.protect(stack.start + PAGE_SIZE..stack.end, Protection::DATA).unwrap();
    space.write(stack.end - 1, &1u8).unwrap();
    assert!(!machine.leaf(stack.end - 1).unwrap().1);

    let low = AddressSpace::new(space.physical.clone()).unwrap();
    low.start_heap(16 * MIB);
    low.settle(false);
    low.map(MIB..MIB + PAGE_SIZE, Area::anonymous(Protection::DATA)).unwrap();
    assert!(low.is_resident(MIB) && !low.is_resident(0));
}
