//! The methods that the tensor types have in common.

/// What any type with a `layout` field can tell about itself.
macro_rules! shape_methods {
    () => {
        /// The type of the elements.
        pub fn dtype(&self) -> $crate::DType {
            self.layout.dtype()
        }

        /// The length of each axis. A scalar has none.
        pub fn shape(&self) -> &[usize] {
            self.layout.shape()
        }

        /// The number of elements.
        pub fn len(&self) -> usize {
            self.layout.len()
        }

        /// Whether there are no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }
    };
}

/// The views of any type with a `layout` and a shared `storage`.
macro_rules! view_methods {
    () => {
        /// For each axis, how many elements lie between neighbours along it.
        pub fn strides(&self) -> &[isize] {
            self.layout.strides()
        }

        /// Whether the elements lie in row-major order with no gaps.
        pub fn is_contiguous(&self) -> bool {
            self.layout.contiguous_bytes().is_some()
        }

        /// Whether both are views of the same memory.
        pub fn shares_storage(&self, other: &Self) -> bool {
            self.storage.is_same(&other.storage)
        }

        /// A view of `range` along `axis`.
        pub fn slice(
            &self,
            axis: usize,
            range: impl std::ops::RangeBounds<usize>,
        ) -> Result<Self, $crate::tensor::TensorError> {
            self.slice_by(axis, range, 1)
        }

        /// A view of every `step`th element of `range` along `axis`. A negative step goes
        /// backwards from the range's last element.
        pub fn slice_by(
            &self,
            axis: usize,
            range: impl std::ops::RangeBounds<usize>,
            step: isize,
        ) -> Result<Self, $crate::tensor::TensorError> {
            self.layout.slice(axis, range, step).map(|layout| self.view(layout))
        }

        /// A view of the elements at `index` along `axis`, without that axis.
        pub fn select(
            &self,
            axis: usize,
            index: usize,
        ) -> Result<Self, $crate::tensor::TensorError> {
            self.layout.select(axis, index).map(|layout| self.view(layout))
        }

        /// A view whose axis `i` is this one's axis `axes[i]`.
        pub fn permute(&self, axes: &[usize]) -> Result<Self, $crate::tensor::TensorError> {
            self.layout.permute(axes).map(|layout| self.view(layout))
        }

        fn view(&self, layout: $crate::tensor::layout::Layout) -> Self {
            Self { layout, storage: self.storage.clone() }
        }
    };
}

macro_rules! debug_as_shape {
    ($type:ident) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({}, {:?})", stringify!($type), self.dtype(), self.shape())
            }
        }
    };
}

pub(super) use {debug_as_shape, shape_methods, view_methods};
