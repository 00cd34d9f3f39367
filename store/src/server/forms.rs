//! The forms that a store has met, and which of them can stand in for each other.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::tiers::{MEMORY, State, Tiers};
use crate::{
    Key,
    form::Form,
    media::{Scratch, checksum},
    protocol::MISSING,
    shelf::{Slot, SlotId, Stage, UNIT},
};

/// Entries of a further form can be read only by ranks of that same form.
const MAX_FORMS: usize = 4096;

/// By each form's digest.
#[derive(Default)]
pub(super) struct Forms(Mutex<HashMap<u128, Known>>);

struct Known {
    form: Arc<Form>,
    /// The other forms that have some of the same planes and heads.
    relatives: Vec<Arc<Form>>,
}

/// Relatives that have all of a form between them, and of which none is spare.
struct Cover {
    numbers: Vec<usize>,
    forms: Arc<[Arc<Form>]>,
}

impl Forms {
    /// Notes a rank's form, also on the devices.
    pub(super) async fn add(&self, tiers: &Arc<Tiers>, form: &Arc<Form>) {
        let encoded = form.encode();
        if !self.learn(form) || encoded.len() > tiers.largest_entry() || tiers.devices.is_empty() {
            return;
        }
        if let (_, Some(mut entry)) = tiers.claim(form.digest, encoded.len(), true).await {
            entry.bytes()[..encoded.len()].copy_from_slice(&encoded);
            entry.complete(true);
        }
    }

    /// Takes in the forms that a device has, at the start.
    pub(super) async fn read_from(&self, tiers: &Tiers, tier: usize) {
        let is_form = |(_, slot): &(SlotId, Slot)| slot.is_form && slot.stage == Stage::Whole;
        let stored =
            Vec::from_iter((0..).zip(tiers.state.lock().tiers[tier].shelf.slots().iter().copied()).filter(is_form));
        for (slot, Slot { record, .. }) in stored {
            let turn = tiers.device(tier).volume.turn_to_read(record.units as usize * UNIT).await;
            let read = turn.read_entry(record.start, Scratch::zeroed(record.units as usize)).await;
            let form = read.ok().and_then(|mut scratch| {
                Form::decode(Some(&*scratch.bytes()).filter(|bytes| checksum(record.id, bytes) == record.checksum)?)
            });
            let is_known = form.is_some_and(|form| self.learn(&Arc::new(form)));
            let shelf = &mut tiers.state.lock().tiers[tier].shelf;
            if is_known { shelf.hold(slot) } else { shelf.discard(slot) }
        }
    }

    pub(super) fn finder(&self, form: &Arc<Form>) -> Finder {
        let relatives = self.0.lock().get(&form.digest).map(|known| known.relatives.clone()).unwrap_or_default();
        Finder { form: form.clone(), relatives }
    }

    /// Returns whether it is known now.
    fn learn(&self, form: &Arc<Form>) -> bool {
        let mut all = self.0.lock();
        if all.len() < MAX_FORMS && !all.contains_key(&form.digest) {
            let mut relatives = Vec::new();
            for other in all.values_mut().filter(|other| form.is_related_to(&other.form)) {
                relatives.push(other.form.clone());
                other.relatives.push(form.clone());
            }
            all.insert(form.digest, Known { form: form.clone(), relatives });
        }
        all.contains_key(&form.digest)
    }
}

/// Finds the pages of one form.
pub(super) struct Finder {
    form: Arc<Form>,
    relatives: Vec<Arc<Form>>,
}

/// Where some pages lie.
pub(super) struct Places {
    /// For each page, the fastest tier that has it, the slowest of those that have its parts, or [`MISSING`].
    pub(super) tiers: Vec<u8>,
    /// By a page's number, the forms that it must be put together from. Most pages are not in it.
    pub(super) parts: HashMap<usize, Arc<[Arc<Form>]>>,
}

impl Finder {
    /// What it finds counts as used, in every tier that has it.
    pub(super) fn find(&self, state: &mut State, pages: &[Key]) -> Places {
        let mut places = Places { tiers: tiers_of(state, &self.form, pages), parts: HashMap::new() };
        let missing = Vec::from_iter((0..pages.len()).filter(|&page| places.tiers[page] == MISSING));
        if missing.is_empty() || self.relatives.is_empty() {
            return places;
        }
        let keys = Vec::from_iter(missing.iter().map(|&page| pages[page]));
        let of_relatives = Vec::from_iter(self.relatives.iter().map(|form| tiers_of(state, form, &keys)));
        let mut covers = HashMap::new();
        for (row, page) in missing.into_iter().enumerate() {
            let present = Vec::from_iter((0..self.relatives.len()).filter(|&form| of_relatives[form][row] != MISSING));
            if let Some(Cover { numbers, forms }) =
                covers.entry(present).or_insert_with_key(|present| self.cover(present))
            {
                places.tiers[page] = numbers.iter().map(|&form| of_relatives[form][row]).fold(MEMORY as u8, u8::max);
                places.parts.insert(page, forms.clone());
            }
        }
        places
    }

    /// From the relatives with these numbers.
    fn cover(&self, present: &[usize]) -> Option<Cover> {
        let covers =
            |numbers: &[usize]| self.form.is_covered_by(&Vec::from_iter(numbers.iter().map(|&n| &*self.relatives[n])));
        let mut needed = covers(present).then(|| present.to_vec())?;
        for number in present {
            let without = Vec::from_iter(needed.iter().copied().filter(|other| other != number));
            if covers(&without) {
                needed = without;
            }
        }
        let forms = needed.iter().map(|&number| self.relatives[number].clone()).collect();
        Some(Cover { numbers: needed, forms })
    }
}

fn tiers_of(state: &mut State, form: &Form, pages: &[Key]) -> Vec<u8> {
    let ids = Vec::from_iter(pages.iter().map(|&page| form.id_of(page)));
    let mut found = vec![MISSING; pages.len()];
    for (number, tier) in state.tiers.iter_mut().enumerate().rev() {
        tier.shelf.use_all(&ids, |page| found[page] = number as u8);
    }
    found
}
