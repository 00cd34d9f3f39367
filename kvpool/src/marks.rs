//! What hand-offs have been told is final, so that safe code cannot write it while a lane reads it.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};

use crate::{Error, Outline, Table, Unit};

/// The releases of one hand-off. They bind writers for as long as this lives.
#[derive(Debug)]
pub struct Marks {
    outline: Arc<Outline>,
    /// A write holds this for reading, so no release comes between its check and its copy.
    state: RwLock<Positions>,
}

#[derive(Debug)]
struct Positions {
    /// For each group.
    held: Vec<Range<usize>>,
    layers: Vec<Mark>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Mark {
    end: usize,
    /// The release had no end, so a slot is final too, and so is a unit that is only part full.
    closed: bool,
}

impl Marks {
    /// Nothing is released yet.
    pub fn new(outline: Arc<Outline>, tables: &[Table]) -> Arc<Self> {
        let layers = vec![Mark::default(); outline.layers.len()];
        let marks = Self { outline, state: RwLock::new(Positions { held: Vec::new(), layers }) };
        marks.hold(tables);
        Arc::new(marks)
    }

    /// The hand-off has these tables now.
    pub fn hold(&self, tables: &[Table]) {
        self.state.write().held = tables.iter().map(|table| table.start..table.tokens).collect();
    }

    /// The positions before `end` are final in these layers. Layers that do not exist are ignored.
    pub fn release(&self, layers: Range<usize>, end: usize) {
        let state = &mut *self.state.write();
        let known = state.layers.iter_mut().zip(&self.outline.layers);
        for (mark, layer) in known.skip(layers.start).take(layers.len()) {
            let released = Mark { end: end.min(state.held[layer.group].end), closed: end >= u32::MAX as usize };
            *mark = released.max(*mark);
        }
    }

    fn covers(&self, state: &Positions, layer: usize, unit: Unit, token: usize) -> bool {
        let group = self.outline.layers[layer].group;
        let Mark { end, closed } = state.layers[layer];
        let Unit::Tokens(size) = unit else { return closed && end > 0 };
        let stripe = self.outline.groups[group].stripe;
        let whole_units = if closed { stripe.count(end).div_ceil(size) } else { stripe.count(end) / size };
        (stripe.count(state.held[group].start) / size..whole_units).contains(&(stripe.count(token) / size))
    }
}

/// The hand-offs that read one handle's pages.
#[derive(Debug, Default)]
pub struct Readers(Mutex<Vec<Weak<Marks>>>);

impl Readers {
    /// Whether that hand-off is one of them.
    pub fn has(&self, marks: &Arc<Marks>) -> bool {
        self.0.lock().iter().any(|known| known.as_ptr() == Arc::as_ptr(marks))
    }

    /// Makes it one.
    pub fn add(&self, marks: &Arc<Marks>) {
        let mut all = self.0.lock();
        all.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(marks));
        all.push(Arc::downgrade(marks));
    }

    /// Calls `write`, unless a hand-off may be reading the unit that holds `token`.
    pub(crate) fn unless_released(
        &self,
        layer: usize,
        unit: Unit,
        token: usize,
        write: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let live: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        let states: Vec<_> = live.iter().map(|marks| marks.state.read_recursive()).collect();
        if live.iter().zip(&states).any(|(marks, state)| marks.covers(state, layer, unit, token)) {
            return Err(Error::Released { layer, token });
        }
        write()
    }
}
