//! torch's storages, and the classes that say what they hold.

use crate::formats::arrays::{View, element_named};
use crate::formats::error::{Result, error};
use crate::pickle::Value;
use crate::tensor::{DType, ElementType};

/// What a persistent id stands for.
#[derive(Clone)]
pub(crate) enum Stored {
    /// A storage, or a window on one, as a view with one axis.
    Storage(View),
    Tensor(View),
    Class(Value),
}

/// The element of a class such as `torch.cuda.FloatStorage`, given its ending.
pub(super) fn element_of(class: &Value, ending: &str) -> Option<&'static ElementType> {
    let name = class.name()?.strip_prefix("torch.")?.rsplit('.').next()?.strip_suffix(ending)?;
    if name == "Untyped" {
        Some(DType::U8.element_type())
    } else {
        ElementType::find(|element| element.torch_class == Some(name))
    }
}

/// The element of a dtype such as `torch.float32`.
pub(super) fn element_of_dtype(dtype: &Value) -> Result<&'static ElementType> {
    element_named(dtype.name().unwrap_or_default().trim_start_matches("torch."))
}

pub(super) fn storage_element(class: &Value) -> Result<&'static ElementType> {
    let unknown =
        || error!(Unsupported, "{} is no known storage", class.name().unwrap_or("a value"));
    element_of(class, "Storage").ok_or_else(unknown)
}

/// `count` of a storage's elements, from `start`.
pub(super) fn window(storage: &View, start: usize, count: usize) -> Result<View> {
    View::new(storage.element, (vec![count], vec![1], start), storage.data.clone())
}

pub(super) fn storage_class(element: &ElementType) -> Value {
    match element.torch_class {
        None => Value::global("torch.storage.UntypedStorage"),
        Some(class) => Value::global(&format!("torch.{class}Storage")),
    }
}
