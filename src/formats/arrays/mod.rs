//! The one form that each array and tensor has in a loaded value, whatever file it came from.
//!
//! | What was saved | Its form |
//! | --- | --- |
//! | A NumPy array of numbers or bools | `numpy.ndarray(shape, code, data, offset, strides)`, in bytes |
//! | A torch tensor | `pickling_queue._torch.rebuild(shape, dtype, data, offset, strides, requires_grad)` |
//! | A torch storage | `pickling_queue._torch.storage(dtype, data)` |

mod dense;
mod forms;
mod named;
mod numpy;
mod view;
mod writable;

pub(super) use dense::Dense;
pub(crate) use forms::{Form, Forms};
pub(super) use named::named;
pub(crate) use view::{View, element_named};
pub(super) use writable::WritableArrays;
pub(crate) use writable::identity;
