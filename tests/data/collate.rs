//! Structs, options, lists and padding.

use pickling_queue::data::{Collate, Padded};

use crate::common::assert_mentions;
use crate::*;

pickling_queue::collate! {
    struct Object {
        corners: [f32; 2],
        name: String,
    }
    struct Objects;
}

pickling_queue::collate! {
    struct Scene {
        samples: Padded,
        label: Option<usize>,
        objects: Vec<Object>,
        pair: Vec<usize>,
    }
    struct Scenes;
}

#[derive(Serialize, Deserialize)]
struct Film;

impl Dataset for Film {
    type Sample = Scene;

    fn len(&self) -> usize {
        4
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<Scene> {
        let object = |n| Object { corners: [n as f32; 2], name: format!("{index}.{n}") };
        Ok(Scene {
            samples: Padded::new(&vec![index as i16; index], -1)?,
            label: (index != 1).then_some(index),
            objects: (0..index).map(object).collect(),
            pair: vec![index; if index == 3 { 5 } else { 2 }],
        })
    }
}

#[test]
fn a_struct_collates_field_by_field_and_names_the_field_that_is_odd() {
    let mut loader = builder(4).skip_bad_samples(true).build(Film).unwrap();
    let Scenes { samples, label, objects, pair } = loader.epoch(0).next().unwrap().unwrap();
    assert_mentions(&loader.report().skipped[0], &["sample 3", "in pair", "length is 5"]);

    assert_eq!(samples.values, Tensor::from_slice(&[-1i16, -1, 1, -1, 2, 2], &[3, 2]).unwrap());
    assert_eq!(samples.lengths.to_vec::<i64>().unwrap(), [0, 1, 2]);
    assert_eq!(
        samples.mask().unwrap().to_vec::<bool>().unwrap(),
        [false, false, true, false, true, true]
    );
    assert_eq!(label.present.to_vec::<bool>().unwrap(), [true, false, true]);
    assert_eq!(label.values.unwrap().to_vec::<i64>().unwrap(), [0, 2]);
    assert_eq!(objects.lengths.to_vec::<i64>().unwrap(), [0, 1, 2]);
    let Objects { corners, name } = objects.values.unwrap();
    assert_eq!(
        (corners.shape(), name),
        (&[3, 2][..], vec!["1.0".to_string(), "2.0".into(), "2.1".into()])
    );
    assert_eq!(pair.to_vec::<i64>().unwrap(), [0, 0, 1, 1, 2, 2]);
}

#[test]
fn frames_are_padded_along_their_first_axis_whatever_their_strides() {
    let frames = Tensor::from_slice(&[1u8, 2, 3, 4], &[2, 2]).unwrap();
    let parts = [frames.permute(&[1, 0]).unwrap(), frames.slice(0, 1..).unwrap()];
    let batch = Padded::collate(parts.map(|it| Padded::tensor(it, 9u8).unwrap()).into()).unwrap();
    assert_eq!(batch.values, Tensor::from_slice(&[1u8, 3, 2, 4, 3, 4, 9, 9], &[2, 2, 2]).unwrap());

    assert_mentions(Padded::tensor(frames.clone(), 0.0f32).unwrap_err(), &["uint8", "float32"]);
    let unlike = vec![Padded::tensor(frames, 0u8).unwrap(), Padded::new(&[1u8], 0).unwrap()];
    assert_mentions(Padded::collate(unlike).unwrap_err(), &["shape after the first axis"]);
}

#[test]
fn parts_that_are_all_absent_or_that_differ_behind_an_absent_one_are_noticed() {
    assert!(Option::<u8>::collate(vec![None, None]).unwrap().values.is_none());
    assert!(Vec::<String>::collate(vec![vec![], vec![]]).unwrap().values.is_none());
    let error = Option::collate(vec![None, Some(vec![1u8]), Some(vec![1, 2])]).unwrap_err();
    assert_mentions(error, &["length is 2"]);
}
