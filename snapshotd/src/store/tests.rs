//! The store with tiers that misbehave, and with this process as the VMM.

#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use quickmatch_mmtemplate::{self as mmtemplate, Hash, PAGE_SIZE, Page, Userfaults};
use quickmatch_protocol::greeting::{self, Area};
use tempfile::TempDir;

use super::*;
use crate::testing::{Heap, assert_fails, domain, file, name};
use crate::{Blob, Cxl, InPlace, Lender, Pages, Region};

/// A tier that can be made to give wrong pages, or to take its memory back.
struct Fickle {
    honest: Cxl,
    lies: AtomicBool,
    is_leased: Option<Arc<AtomicBool>>,
}

impl Tier for Fickle {
    fn medium(&self) -> Medium {
        Medium::Cxl
    }

    fn holds(&self, domain: &Domain, hashes: &[Hash]) -> io::Result<Vec<bool>> {
        self.honest.holds(domain, hashes)
    }

    fn read(&self, domain: &Domain, hashes: &[Hash], pages: &mut [Page]) -> io::Result<Vec<bool>> {
        let found = self.honest.read(domain, hashes, pages);
        pages.iter_mut().for_each(|page| page[9] ^= u8::from(self.lies.load(SeqCst)));
        found
    }

    fn names(&self, domain: &Domain) -> io::Result<Vec<Name>> {
        self.honest.names(domain)
    }

    fn manifest(&self, domain: &Domain, name: &Name) -> io::Result<Option<Manifest>> {
        self.honest.manifest(domain, name)
    }

    fn receive(
        &self,
        domain: &Domain,
        name: &Name,
        clash: Clash,
        manifest: &Manifest,
        source: &dyn Pages,
        progress: &Progress,
    ) -> io::Result<()> {
        self.honest.receive(domain, name, clash, manifest, source, progress)
    }

    fn remove(&self, domain: &Domain, name: &Name) -> io::Result<bool> {
        self.honest.remove(domain, name)
    }

    fn collect(&self, domain: &Domain, progress: &Progress) -> io::Result<Collected> {
        self.honest.collect(domain, progress)
    }

    fn map(&self, domain: &Domain, name: &Name, region: &Blob) -> io::Result<Option<InPlace>> {
        let Some(is_leased) = self.is_leased.clone() else { return Ok(None) };
        let mut offer = self.honest.map(domain, name, region)?.unwrap();
        offer.layout.extents[0].pages -= u32::from(self.lies.swap(false, SeqCst));
        Ok(Some(InPlace { is_leased: Box::new(move || is_leased.load(SeqCst)), ..offer }))
    }

    fn received_bytes(&self) -> u64 {
        0
    }
}

struct Rig {
    store: Store,
    tiers: [Arc<Fickle>; 2],
    template: Arc<Template>,
    _folder: TempDir,
}

impl Rig {
    /// A template that two tiers have, and that is pulled lazily from the first.
    fn new(ram: &[u8], is_leased: Option<Arc<AtomicBool>>) -> Self {
        let (folder, mut heap, progress) =
            (tempfile::tempdir().unwrap(), Heap::default(), Progress::default());
        let manifest = heap.template([(Part::Ram, ram.into()), (Part::State, b"state".into())]);
        let tiers = ["first", "second"].map(|called| {
            std::fs::create_dir(folder.path().join(called)).unwrap();
            let honest = Cxl::open(&folder.path().join(called), "0123456789abcdef").unwrap();
            honest
                .receive(&domain("a"), &name("t"), Clash::Replace, &manifest, &heap, &progress)
                .unwrap();
            Arc::new(Fickle { honest, lies: false.into(), is_leased: is_leased.clone() })
        });
        let named = ["first", "second"]
            .into_iter()
            .zip(&tiers)
            .map(|(it, tier)| (name(it), tier.clone() as _));
        let disk = Disk::open(&folder.path().join("own")).unwrap().into();
        let store = Store::of(disk, named.collect(), &Settings::default()).unwrap();
        let lender = Lender { tier: name("first"), name: name("t") };
        let template = store.pull(&domain("a"), manifest, Some(lender), None, &progress).unwrap();
        Self { store, tiers, template, _folder: folder }
    }

    fn ram(&self) -> io::Result<Vec<u8>> {
        self.store.read(&self.template, Part::Ram, u64::MAX)
    }
}

fn bytes(region: &mmtemplate::Region) -> Vec<u8> {
    // SAFETY: the region is this long, and only this thread uses it.
    unsafe { std::slice::from_raw_parts(region.as_ptr(), region.pages() as usize * PAGE_SIZE) }
        .to_vec()
}

#[test]
fn a_wrong_page_is_sought_in_the_next_tier_and_never_given() {
    let rig = Rig::new(&file(1..300), None);
    rig.tiers[0].lies.store(true, SeqCst);
    assert!(rig.ram().unwrap() == file(1..300));
    rig.tiers[1].lies.store(true, SeqCst);
    assert_eq!(rig.ram().unwrap_err().to_string(), "some of its pages are missing or damaged");
}

#[test]
fn memory_is_mapped_in_place_only_if_it_is_right_and_only_while_it_is_leased() {
    let is_leased = Arc::new(AtomicBool::new(true));
    let rig = Rig::new(&file(1..9), Some(is_leased.clone()));
    let is_in_place = |resident: &Resident| matches!(resident.regions.all(), [Region::InPlace(_)]);
    rig.tiers[0].lies.store(true, SeqCst);
    assert!(!is_in_place(&rig.store.load(&rig.template).unwrap()));

    rig.template.resident.lock().take();
    let resident = rig.store.load(&rig.template).unwrap();
    assert!(is_in_place(&resident));
    let loan = resident.regions.lend().unwrap();
    let mut vmm = std::process::Command::new("sleep").arg("600").spawn().unwrap();
    loan.tether().unwrap().bind(vmm.id()).unwrap();
    is_leased.store(false, SeqCst);
    assert_eq!(vmm.wait().unwrap().signal(), Some(9));
    assert_eq!(rustix::io::read(loan.memory().tether.unwrap().socket, &mut [0]), Ok(0));
    assert!(loan.tether().unwrap().failure().unwrap().to_string().ends_with("has taken it back"));
    assert!(!is_in_place(&rig.store.load(&rig.template).unwrap()));
}

#[test]
fn what_a_balloon_takes_reads_as_zeros_whether_or_not_it_had_been_served() {
    let seeds = || (0..2000).map(|page| if page % 7 == 0 { 0 } else { page });
    let rig = Rig::new(&file(seeds()), None);
    let region = mmtemplate::Region::reserve(2000).unwrap();
    let (start, half) = (region.as_ptr().addr() as u64, 1000 * PAGE_SIZE as u64);
    let faults = Userfaults::of_missing_pages(start..start + 2 * half).unwrap();
    let socket = UnixStream::connect(rig.store.serve(&rig.template).unwrap().backend_path).unwrap();
    let areas = [0, half].map(|offset| Area {
        address: start + offset,
        size: half,
        offset,
        page_size: 4096,
    });
    greeting::send(&socket, &areas, faults.as_fd()).unwrap();

    let taken = |page: &u32| (990..1010).contains(page) || page % 100 == 3;
    let expected = file((0..).zip(seeds()).map(|(page, seed)| if taken(&page) { 0 } else { seed }));
    assert_eq!(region.nonzero(&(0..500).collect()).unwrap().len(), 428);
    std::thread::scope(|scope| {
        scope.spawn(|| region.discard(&(0..2000).filter(taken).collect()).unwrap());
        region.nonzero(&region.all()).unwrap();
    });
    assert!(bytes(&region) == expected);
}

#[test]
fn a_working_set_is_kept_only_if_it_fits_and_is_the_largest_so_far() {
    let rig = Rig::new(&file(1..9), None);
    let learn = |regions: &[std::ops::Range<u32>]| {
        let sets = regions
            .iter()
            .map(|pages| WorkingSet { read: pages.clone().collect(), ..WorkingSet::default() });
        let learnt = rig
            .store
            .learn(&rig.template, blob::seal("test", &Vec::from_iter(sets).encode()).unwrap());
        learnt.map(|()| rig.template.manifest().hot_pages()).ok()
    };
    let one = |pages| learn(std::slice::from_ref(&pages));
    assert_eq!([one(0..9), learn(&[0..1, 0..1]), learn(&[])], [None; 3]);
    assert_eq!([one(0..3), one(0..2), one(4..8)], [Some(3), Some(3), Some(4)]);
}

#[test]
fn a_lazy_pull_leaves_a_whole_template_whole_unless_it_is_forced() {
    let (rig, progress) = (Rig::new(&file(1..9), None), Progress::default());
    let pull = |lender, clash| {
        let manifest = Manifest::clone(&rig.template.manifest());
        let pulled =
            rig.store.pull(&domain("a"), manifest, lender, Some((&name("t"), clash)), &progress);
        pulled.unwrap().lender.is_some()
    };
    assert!(!pull(None, Clash::Refuse));
    assert!(!pull(rig.template.lender.clone(), Clash::Refuse));
    assert!(pull(rig.template.lender.clone(), Clash::Replace));
}

#[test]
fn a_tier_cannot_have_a_domains_pages_made_public() {
    let (rig, progress) = (Rig::new(&file(1..9), None), Progress::default());
    let mut manifest = Manifest::clone(&rig.template.manifest());
    manifest.parts.values_mut().for_each(|entry| entry.public = true);
    let pulled = rig.store.pull(&domain("a"), manifest, None, None, &progress).unwrap();
    let root = [pulled.manifest().parts[&Part::Ram].blob.root];
    let holds = |owner| rig.store.disk().holds(&domain(owner), &root).unwrap() == [true];
    assert!(holds("a") && !holds("b"));
}

#[test]
fn a_name_that_was_taken_during_a_push_is_not_taken_over() {
    let (rig, mut heap) = (Rig::new(&file(1..9), None), Heap::default());
    let (other, a, t) = (heap.template([(Part::Ram, file([99]))]), domain("a"), name("t"));
    rig.store.disk().name(&t, &rig.template).unwrap();
    for tier in [rig.store.disk() as &dyn Tier, &*rig.tiers[0]] {
        let outcome = tier.receive(&a, &t, Clash::Refuse, &other, &heap, &Progress::default());
        assert_fails(outcome, ErrorKind::AlreadyExists, "there is a template t already");
        assert!(tier.manifest(&a, &t).unwrap().unwrap().has_parts_of(&rig.template.manifest()));
    }
}

#[test]
fn a_vmm_with_no_pidfd_is_served_after_it_hangs_up() {
    let (folder, a, ram) = (tempfile::tempdir().unwrap(), domain("a"), file(1..40));
    let store = Store::open(folder.path(), &Settings::default()).unwrap();
    crate::testing::push(store.disk(), "a", "t", Part::Ram, &ram).unwrap();
    let (template, sources) = (store.get(&a, &name("t")).unwrap(), store.sources.clone());
    // The session outlasts the test, since this process does.
    let memory = Box::leak(Box::new(memmap2::MmapMut::map_anon(ram.len()).unwrap()));
    let (address, size) = (memory.as_ptr() as u64, ram.len() as u64);
    let faults = Userfaults::of_missing_pages(address..address + size).unwrap();
    let ((ours, theirs), teacher) = (UnixStream::pair().unwrap(), store.upkeep.teacher().clone());
    let area = Area { address, size, offset: 0, page_size: PAGE_SIZE as u64 };
    greeting::send(&ours, &[area], faults.as_fd()).unwrap();
    // If the session ends, the memory reads as zeros.
    drop((ours, faults));
    let serve = crate::page_server::session::serve;
    std::thread::spawn(move || serve(&theirs, None, &template, &sources, &teacher));
    assert!(memory[..] == ram);
}
