//! Looks into a [`Tree`] and changes it, as merging layers takes. Only `resolve` follows links.

use std::collections::BTreeMap;

use super::tree::{Attributes, Content, NodeId, PathError, ROOT, Tree, steps};

/// The most names to walk for one path, with those in its links. It bounds the time of a look-up.
const MAX_STEPS: usize = 256;

impl<F> Tree<F> {
    pub fn contains(&self, path: impl AsRef<[u8]>) -> bool {
        self.find(path.as_ref()).is_some()
    }

    pub fn is_directory(&self, path: impl AsRef<[u8]>) -> bool {
        self.find(path.as_ref()).and_then(|id| self.children(id)).is_some()
    }

    /// The source of the regular file at `path`.
    pub fn file(&self, path: impl AsRef<[u8]>) -> Option<&F> {
        match &self.nodes[self.find(path.as_ref())?].content {
            Content::File { source, .. } => Some(source),
            _ => None,
        }
    }

    /// The names in the directory at `path`, in order.
    pub fn names(&self, path: impl AsRef<[u8]>) -> impl Iterator<Item = &[u8]> {
        let children = self.find(path.as_ref()).and_then(|id| self.children(id));
        children.into_iter().flat_map(BTreeMap::keys).map(Vec::as_slice)
    }

    /// Where `path` leads, whether or not anything is there. As in a `chroot`, no link leads out.
    pub fn resolve(&self, path: impl AsRef<[u8]>) -> Result<Vec<u8>, PathError> {
        // One iterator for the path, and one for each link that is being followed.
        let mut pending = vec![steps(path.as_ref())];
        let mut reached: Vec<(&[u8], Option<NodeId>)> = Vec::new();
        for _ in 0..MAX_STEPS {
            let Some(names) = pending.last_mut() else {
                return Ok(Vec::from_iter(reached.iter().map(|step| step.0)).join(&b'/'));
            };
            match names.next() {
                None => drop(pending.pop()),
                Some(b"..") => drop(reached.pop()),
                Some(name) => {
                    let parent = reached.last().map_or(Some(ROOT), |step| step.1);
                    let id = parent.and_then(|parent| self.child(parent, name));
                    if let Some(Content::Symlink(target)) = id.map(|id| &self.nodes[id].content) {
                        if target.starts_with(b"/") {
                            reached.clear();
                        }
                        pending.push(steps(target));
                    } else {
                        reached.push((name, id));
                    }
                }
            }
        }
        Err(PathError::Loop)
    }

    /// Removes whatever is at `path`, unless that is the root.
    pub fn remove(&mut self, path: impl AsRef<[u8]>) {
        let mut names = steps(path.as_ref());
        if let Some(name) = names.next_back()
            && let Some(parent) = names.try_fold(ROOT, |id, name| self.child(id, name))
            && let Some(children) = self.children_mut(parent)
        {
            children.remove(name);
        }
    }

    /// Empties the directory at `path`.
    pub fn clear(&mut self, path: &[u8]) {
        if let Some(children) = self.find(path).and_then(|id| self.children_mut(id)) {
            children.clear();
        }
    }

    pub fn make_executable(&mut self, path: &[u8]) {
        if let Some(id) = self.find(path) {
            self.nodes[id].attributes.permissions |= 0o111;
        }
    }

    /// Makes `path` another name of the file or symlink at `target`, in place of what is there.
    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<(), PathError> {
        let id = self.find(target).filter(|&id| self.children(id).is_none());
        let (id, name) = id.zip(steps(path).next_back()).ok_or(PathError::BadHardLink)?;
        self.remove(path);
        // A stand-in, so that the path is checked and counted as any other is.
        let stand_in = self.add(path, Attributes::READABLE, Content::empty_directory())?;
        self.attach(self.nodes[stand_in].parent, name.into(), id);
        Ok(())
    }

    /// Lays `other` over the directory at `path`. Directories merge, and anything else is replaced.
    pub fn graft(&mut self, path: &str, other: Self) -> Result<(), PathError> {
        let top = self.add(path.as_bytes(), Attributes::EXECUTABLE, Content::empty_directory())?;
        let base = self.nodes.len();
        if base + other.nodes.len() > self.max_nodes {
            return Err(PathError::TooMany(self.max_nodes));
        }
        for mut node in other.nodes {
            node.parent += base;
            if let Content::Directory(children) = &mut node.content {
                children.values_mut().for_each(|child| *child += base);
            }
            self.nodes.push(node);
        }
        let mut pending = vec![(top, base + ROOT)];
        while let Some((lower, upper)) = pending.pop() {
            for (name, new) in self.children_mut(upper).map(std::mem::take).unwrap_or_default() {
                match self.child(lower, &name) {
                    Some(old) if self.children(old).and(self.children(new)).is_some() => {
                        pending.push((old, new));
                    }
                    _ => self.attach(lower, name, new),
                }
            }
        }
        Ok(())
    }

    fn attach(&mut self, parent: NodeId, name: Vec<u8>, child: NodeId) {
        self.nodes[child].parent = parent;
        if let Some(children) = self.children_mut(parent) {
            children.insert(name, child);
        }
    }

    fn find(&self, path: &[u8]) -> Option<NodeId> {
        steps(path).try_fold(ROOT, |id, name| self.child(id, name))
    }

    fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.children(parent)?.get(name).copied()
    }

    fn children(&self, id: NodeId) -> Option<&BTreeMap<Vec<u8>, NodeId>> {
        match &self.nodes[id].content {
            Content::Directory(children) => Some(children),
            _ => None,
        }
    }

    fn children_mut(&mut self, id: NodeId) -> Option<&mut BTreeMap<Vec<u8>, NodeId>> {
        match &mut self.nodes[id].content {
            Content::Directory(children) => Some(children),
            _ => None,
        }
    }
}
