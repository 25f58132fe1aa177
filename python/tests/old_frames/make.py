"""Writes the pickle of this folder for the pandas that runs it. It works back to Python 3.7."""

import os
import pickle

import numpy as np
import pandas as pd
import scipy.sparse


def values():
    days = pd.date_range("2020-03-28", periods=3, freq="D")
    columns = {
        "ints": [1, 2, 3],
        "floats": [0.5, np.nan, 2.0],
        "text": pd.Series(["a", None, "é"], dtype=object),
        "kinds": pd.Categorical(["x", "y", "x"], ordered=True),
        "days": days,
        "zoned": days.tz_localize("Europe/Paris"),
        "spans": pd.to_timedelta([1, 2, 3], unit="s"),
        "maybe": pd.array([1, None, 3], dtype="Int64"),
        "months": pd.period_range("2020-01", periods=3, freq="M"),
    }
    pairs = pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["k", "n"])
    return {
        "frame": pd.DataFrame(columns),
        "by day": pd.DataFrame({"x": [1, 2, 3]}, index=days),
        "by pair": pd.Series([1.5, 2.5, 3.5], index=pairs, name="s"),
        "by number": pd.Series([1, 2], index=[10, 20]),
        "objects": pd.Series([pd.Timestamp(0, tz="Asia/Tokyo"), pd.Timedelta(1), pd.NaT, 1]),
        "matrix": scipy.sparse.csr_matrix(np.eye(3)),
    }


if __name__ == "__main__":
    name = "pandas-" + pd.__version__ + ".pkl"
    with open(os.path.join(os.path.dirname(__file__), name), "wb") as file:
        pickle.dump(values(), file)
