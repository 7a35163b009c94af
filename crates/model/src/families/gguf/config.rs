//! The Transformers config that a file's metadata is being turned into.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::config::Fields;
use crate::weights::Gguf;

pub struct Translation<'a> {
    pub json: Map<String, Value>,
    pub file: &'a Gguf,
    /// Without those of a head for multi-token prediction.
    pub layers: usize,
}

impl Translation<'_> {
    pub fn fields(&self) -> Fields<'_> {
        Fields(&self.json)
    }

    /// `outer.inner` names a key of an object.
    fn entry(&mut self, key: &str) -> &mut Value {
        let (outer, inner) = key.split_once('.').map_or((key, None), |(outer, inner)| (outer, Some(inner)));
        let entry = self.json.entry(outer).or_insert(Value::Null);
        match inner {
            Some(inner) => &mut entry[inner],
            None => entry,
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        *self.entry(key) = value.into();
    }

    /// Sets a key on which the file is silent.
    pub fn fill(&mut self, key: &str, value: impl Into<Value>) {
        let entry = self.entry(key);
        if entry.is_null() {
            *entry = value.into();
        }
    }

    pub fn take(&mut self, key: &str) -> Value {
        self.json.remove(key).unwrap_or_default()
    }

    pub fn has_tensor(&self, layer: usize, name: &str) -> bool {
        self.file.has_tensor(&format!("blk.{layer}.{name}"))
    }

    /// A size for each layer, where a file may have one for all.
    pub fn by_layer(&self, key: &str) -> Result<Vec<usize>> {
        if !self.json.get(key).is_some_and(Value::is_array) {
            return Ok(vec![self.fields().count(key)?; self.layers]);
        }
        let mut sizes: Vec<usize> = self.fields().required(key)?;
        ensure!(sizes.len() >= self.layers, "`{key}` has {} entries for {} layers", sizes.len(), self.layers);
        sizes.truncate(self.layers);
        Ok(sizes)
    }

    /// Sets a key to the one size that layers have for it. A layer with none has zero.
    pub fn set_common(&mut self, key: &str, sizes: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut sizes = sizes.into_iter().filter(|&size| size > 0);
        let first = sizes.next();
        ensure!(sizes.all(|size| Some(size) == first), "layers that differ in `{key}` are not supported");
        self.set(key, first);
        Ok(())
    }

    /// Names each layer's type from a list of flags, which may go on past the model's own layers.
    pub fn set_layer_types(&mut self, flags: impl IntoIterator<Item = bool>, flagged: &str) {
        let types = flags.into_iter().take(self.layers).map(|flag| if flag { flagged } else { "full_attention" });
        self.set("layer_types", Vec::from_iter(types));
    }

    /// Sets `key` to the quotient of two others.
    pub fn divide(&mut self, key: &str, whole: &str, divisor: &str) -> Result<()> {
        let whole = self.fields().size(whole)?;
        let divisor = self.fields().size(divisor)?;
        ensure!(whole.is_multiple_of(divisor), "`{key}` would be {whole} / {divisor}, which is not whole");
        self.set(key, whole / divisor);
        Ok(())
    }
}
