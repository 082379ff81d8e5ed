//! Which sandbox a start gets, and how many are kept. This is bookkeeping alone.

/// The most sandboxes that demand can add to those that are always kept.
const MAX_EXTRA: usize = 64;

/// The huge pages of a primed sandbox: those that it always has, and the most.
const LASTING: u8 = 8;
const MOST: u8 = 64;

/// Those of one that is primed for a crowd.
pub const FOR_CROWD: u8 = 16;

pub struct Shelves<T> {
    /// How many are always kept. They have seen no guest, and one of them is primed.
    floor: usize,
    /// How many more are wanted: one for each start that has found none.
    extra: usize,
    /// The most starts that were under way when one found none primed, up to `most_primed`.
    crowd: usize,
    most_primed: usize,
    /// Those that hold huge pages.
    primed: Vec<T>,
    plain: Vec<T>,
    /// Those that have run a guest, each with the only domain whose guests it may run.
    used: Vec<(String, T)>,
    /// The fewest that were left, since demand was last reviewed.
    fewest: usize,
    /// The starts that are under way.
    pub starting: usize,
    /// The huge pages that the latest start had a use for.
    pub need: usize,
}

/// A sandbox that should be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Primed,
    /// Primed to last, since a burst leaves no core free to fault more in.
    ForCrowd,
    Plain,
}

impl<T> Shelves<T> {
    pub fn new(floor: usize, most_primed: usize) -> Self {
        let (extra, crowd, primed, plain, used, fewest, starting, need) = Default::default();
        Self { floor, extra, crowd, most_primed, primed, plain, used, fewest, starting, need }
    }

    /// A lone start gets the fastest. One of several gets the one that is cheapest to replace.
    pub fn take(&mut self, domain: Option<&str>) -> Option<T> {
        let is_used = self.own(domain).is_some() && (self.starting > 1 || self.primed.is_empty());
        if !is_used && let Some(primed) = self.primed.pop() {
            self.fewest = self.fewest.min(self.len());
            return Some(primed);
        }
        if !is_used && self.floor > 0 {
            self.crowd = self.crowd.max(self.starting).min(self.most_primed);
        }
        self.take_unprimed(domain)
    }

    /// One for a start that has no use for huge pages.
    pub fn take_unprimed(&mut self, domain: Option<&str>) -> Option<T> {
        let taken = self.own(domain).map(|it| self.used.remove(it).1).or_else(|| self.plain.pop());
        self.extra = MAX_EXTRA.min(self.extra + usize::from(taken.is_none() && self.floor > 0));
        self.fewest = self.fewest.min(self.len());
        taken
    }

    fn own(&self, domain: Option<&str>) -> Option<usize> {
        self.used.iter().rposition(|(owner, _)| Some(owner.as_str()) == domain)
    }

    pub fn lacking(&self) -> Option<Kind> {
        let is_short =
            self.len() < self.floor + self.extra || self.len() - self.used.len() < self.floor;
        match self.primed.len() {
            count if count >= self.wanted_primed() => is_short.then_some(Kind::Plain),
            _ if self.crowd > self.floor => Some(Kind::ForCrowd),
            _ => Some(Kind::Primed),
        }
    }

    /// How many huge pages one of `kind` is to fault in, and how many of those must last.
    pub fn huge_pages(&self, kind: Kind) -> (u8, u8) {
        match kind {
            Kind::Primed => (self.need.clamp(LASTING.into(), MOST.into()) as u8, LASTING),
            Kind::ForCrowd => (FOR_CROWD, FOR_CROWD),
            Kind::Plain => (0, 0),
        }
    }

    pub fn put(&mut self, kind: Kind, sandbox: T) {
        if kind == Kind::Plain { &mut self.plain } else { &mut self.primed }.push(sandbox);
    }

    /// Whether a used one is worth keeping. There is room for those that are in use to come back.
    pub fn has_room(&self) -> bool {
        self.used.len() < 2 * self.extra
    }

    /// Keeps a used one, or hands it back.
    pub fn put_used(&mut self, domain: String, sandbox: T) -> Option<T> {
        if !self.has_room() {
            return Some(sandbox);
        }
        self.used.push((domain, sandbox));
        None
    }

    /// Wants fewer, by half of those that no start has needed since the last review. Hands back
    /// the surplus.
    pub fn review(&mut self) -> Vec<T> {
        let unneeded = self.fewest.div_ceil(2);
        self.extra = self.extra.saturating_sub(unneeded);
        self.crowd = self.crowd.saturating_sub(unneeded);
        let mut ended = self.primed.split_off(self.wanted_primed().min(self.primed.len()));
        while self.len() > self.floor + self.extra
            && let Some(surplus) = self.used.pop().map(|it| it.1).or_else(|| self.plain.pop())
        {
            ended.push(surplus);
        }
        self.fewest = self.len();
        ended
    }

    fn wanted_primed(&self) -> usize {
        self.crowd.max(self.floor.min(1))
    }

    fn len(&self) -> usize {
        self.primed.len() + self.plain.len() + self.used.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sandbox is its kind, or `None` once it is used.
    type Kinds = Shelves<Option<Kind>>;

    fn fill(shelves: &mut Kinds) -> Vec<Kind> {
        let make = || shelves.lacking().inspect(|&kind| shelves.put(kind, Some(kind)));
        std::iter::from_fn(make).collect()
    }

    /// How many of ten starts find a sandbox, when so many of them overlap.
    fn burst(shelves: &mut Kinds, overlapping: usize) -> usize {
        shelves.starting = overlapping;
        (0..10).filter_map(|_| shelves.take(None)).count()
    }

    #[test]
    fn the_stock_grows_to_a_burst_stays_while_those_recur_and_then_dwindles() {
        let mut shelves = Kinds::new(2, 8);
        assert_eq!(
            (fill(&mut shelves), burst(&mut shelves, 10)),
            (vec![Kind::Primed, Kind::Plain], 2)
        );
        for _ in 0..2 {
            assert_eq!(fill(&mut shelves), [&[Kind::ForCrowd; 8][..], &[Kind::Plain; 2]].concat());
            assert_eq!((shelves.review().len(), burst(&mut shelves, 10)), (0, 10));
        }
        fill(&mut shelves);
        assert_eq!([(); 4].map(|()| shelves.review().len()), [0, 5, 3, 0]);
        assert_eq!((fill(&mut shelves).len(), shelves.primed.len(), shelves.len()), (0, 1, 2));
    }

    #[test]
    fn demand_is_bounded_and_starts_that_do_not_overlap_prime_no_more() {
        let mut shelves = Kinds::new(2, 8);
        assert!((0..100).all(|_| burst(&mut shelves, 1) == 0));
        assert_eq!((fill(&mut shelves).len(), shelves.primed.len()), (2 + MAX_EXTRA, 1));
    }

    #[test]
    fn a_sandbox_is_primed_for_the_latest_start_within_bounds() {
        let primed = |need| Kinds { need, ..Kinds::new(2, 8) }.huge_pages(Kind::Primed);
        assert_eq!([0, 13, 300].map(primed), [(8, 8), (13, 8), (64, 8)]);
    }

    #[test]
    fn a_burst_of_lean_starts_takes_no_primed_sandbox_and_has_none_made() {
        let mut shelves = Kinds::new(2, 8);
        (_, shelves.starting) = (fill(&mut shelves), 3);
        assert_eq!(
            [(); 3].map(|()| shelves.take_unprimed(None)),
            [Some(Some(Kind::Plain)), None, None]
        );
        assert_eq!(fill(&mut shelves), [Kind::Plain; 3]);
    }

    #[test]
    fn a_used_sandbox_is_kept_only_under_demand_and_serves_only_its_own_domain() {
        let mut shelves = Kinds::new(1, 1);
        assert_eq!(shelves.put_used("a".into(), None), Some(None));
        shelves.take(None);
        assert_eq!(shelves.put_used("a".into(), None), None);
        assert_eq!(
            [None, Some("b"), Some("a")].map(|it| shelves.take(it)),
            [None, None, Some(None)]
        );
    }
}
