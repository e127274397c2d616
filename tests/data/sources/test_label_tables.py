"""Label tables, in the forms that competitions, hubs and labelling tools write."""

import json

import numpy as np
import pytest
from datasets import contents, tree

from cifar_jax.data import load_dataset
from cifar_jax.data.sources import find
from cifar_jax.data.sources.tables import read_table
from cifar_jax.errors import UserError

FLAT = "images/a1.jpg images/b2.jpg images/c3.jpg images/d4.jpg"
FOLDERS = "boxer/b2.jpg boxer/d4.jpg pug/a1.jpg pug/c3.jpg"
BREEDS = ["pug", "boxer", "pug", "boxer"]
TRAIN = {"train": BREEDS}


def make(root, images, tables):
    tree(root, *images.split())
    for name, text in tables.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


def table(header, row):
    """The four dogs. `row` is filled with an id, its number from 0, its breed and its breed's."""
    ids = ("a1", "b2", "c3", "d4")
    rows = [
        row.format(id=name, n=n, breed=BREEDS[n], k=n % 2, j=1 - n % 2, half=n // 2)
        for n, name in enumerate(ids)
    ]
    return "\n".join([header, *rows]) + "\n"


LABEL_STUDIO = [
    {
        "id": n,
        "annotations": [{"result": [{"value": {"choices": [breed]}, "type": "choices"}]}],
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name}.jpg"},
    }
    for n, (name, breed) in enumerate(zip(("a1", "b2", "c3", "d4"), BREEDS, strict=True))
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", table("image_id,breed", "{id},{breed}")),
        ("dogs.csv", table("Hunde, Stand 2024;;\nRasse;Gewicht;Bild", "{breed};{n},5;{id}.JPG")),
        ("dogs.tsv", table("\tphoto\twidth\tbreed", "{n}\tC:\\my\\{id}.png\t{half}\t{breed}")),
        ("labels.csv", table("file,site,label", "images/{id}.jpg,{half},{breed}")),
        ("labels.csv", table("file,class_id,class_name", "{id},{k},{breed}")),
        ("labels.csv", table("file,code,breed,notes", '{id},{k},{breed},"two\nlines"')),
        ("train.csv", table("filename, pug, boxer", "{id}.jpg, {j}, {k}")),
        ("truth.csv", table("image,pug,boxer,UNK", "{id},{j}.0,{k}.0,0.0")),
        ("annotations/all.txt", table("", "images/{id}.jpg {breed}")),
        ("import.csv", table("", "TRAIN,https://example.org/{id}.jpg?size=2,{breed}")),
        ("images/metadata.jsonl", table("", '{{"file_name": "{id}.jpg", "label": "{breed}"}}')),
        ("labels.json", json.dumps(dict(zip(FLAT.split(), BREEDS, strict=True)))),
        ("project-1.json", json.dumps(LABEL_STUDIO, indent=1)),
        ("project-1.csv", table("annotator,choice,id,image", "{half},{breed},{n},/f/?d={id}.jpg")),
    ],
)
def test_one_table_beside_its_images(tmp_path, name, text):
    make(tmp_path, FLAT, {name: text, "README.txt": "See a1.jpg", "images/a1.txt": "a1 is a pug"})
    for source in (tmp_path, tmp_path / name):
        data = load_dataset(source, 8)
        assert contents(data) == TRAIN
        assert data.train.names() == ["a1.jpg", "b2.jpg", "c3.jpg", "d4.jpg"]
    assert set(map(str, find(str(tmp_path)).files)) == {
        str(tmp_path / file) for file in (name, *FLAT.split())
    }


LAYOUTS = {
    "a competition": (
        "train_images/1.jpg train_images/2.jpg test_images/1.jpg test_images/2.jpg",
        {
            "train.csv": "image_id,age,label\n2.jpg,5,1.0\n1.jpg,6,-1\n",
            "test.csv": "image_id,age\n1.jpg,1\n2.jpg,1\n",
            "train_folds.csv": "image_id,label,fold\n1.jpg,0,0\n2.jpg,0,1\n",
            "sample_submission.csv": "image_id,label\n1.jpg,1\n2.jpg,1\n",
        },
        {"train": ["-1", "1"]},
    ),
    "test images among the others": (
        f"{FLAT} images/e5.jpg",
        {
            "labels.csv": table("image_id,breed", "{id},{breed}"),
            "sample_submission.csv": "image_id,pug,boxer\ne5,1,0\n",
            "out.csv": "path,label,probability\nimages/e5.jpg,pug,0.9\n",
            "oof.csv": table("image,predicted,true", "{id}.jpg,pug,{breed}"),
        },
        TRAIN,
    ),
    "a test table with a filler": (
        "train/1.jpg train/2.jpg test/1.jpg test/2.jpg",
        {"train.csv": "id,label\n1,0e+00\n2,1.0e+00\n", "test.csv": "id,label\n1,0\n2,0\n"},
        {"train": ["0", "1"]},
    ),
    "a table for each split": (
        "train/1.jpg train/2.jpg test/1.jpg test/2.jpg",
        {"Training_set.csv": "id,kind\n1,a\n2,b\n", "Testing_set.csv": "id,kind\n1,b\n2,a\n"},
        {"train": ["a", "b"], "test": ["b", "a"]},
    ),
    "Roboflow": (
        "train/x.jpg train/y.jpg train/z.jpg valid/x.jpg",
        {
            "train/_classes.csv": "filename,Unlabeled,a,b\nx.jpg,0,1,0\ny.jpg,0,0,1\nz.jpg,1,0,0",
            "valid/_classes.csv": "filename, Unlabeled, a, b\nx.jpg, 0, 0, 1\n",
        },
        {"train": ["a", "b"], "val": ["b"]},
    ),
    "paths into split folders": (
        "train/x.jpg train/y.jpg test/x.jpg",
        {"metadata.csv": "file_name,label\ntest/x.jpg,b\ntrain/x.jpg,a\ntrain/y.jpg,b\n"},
        {"train": ["a", "b"], "test": ["b"]},
    ),
    "a split column": (
        FLAT,
        {"all.csv": "file,data set,kind\na1,Train,a\nb2,train,b\nc3,valid,b\nd4,test,\n"},
        {"train": ["a", "b"], "val": ["b"]},
    ),
    "fastai's flag": (
        FLAT,
        {"all.csv": table("name,breed,is_valid", "{id},{breed},{half}")},
        {"train": BREEDS[:2], "val": BREEDS[2:]},
    ),
    "images in parts": (
        "HAM_part_1/a1.jpg HAM_part_1/b2.jpg HAM_part_2/c3.jpg HAM_part_2/d4.jpg",
        {"metadata.csv": table("image_id,dx", "{id},{breed}")},
        TRAIN,
    ),
    "a list of classes beside numbered images": (
        "0.jpg 1.jpg 2.jpg 3.jpg",
        {"labels.csv": table("id,label", "{n},{k}"), "classes.csv": "id,label\n0,pug\n1,boxer\n"},
        {"train": list("0101")},
    ),
    "Tiny ImageNet": (
        "train/n01/images/n01_0.JPEG train/n02/images/n02_0.JPEG test/images/test_0.JPEG "
        "val/images/val_0.JPEG val/images/val_1.JPEG val/images/val_2.JPEG",
        {
            "wnids.txt": "n02\nn01\n",
            "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t3\t60\t63\n",
            "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t1\t9\t9\nval_1.JPEG\tn01\t0\t2\t9\t8\n"
            "val_2.JPEG\tn01\t5\t2\t9\t9\n",
        },
        {"train": ["n01", "n02"], "val": ["n02", "n01", "n01"]},
    ),
    "lists that split class folders": (
        "images/a/1.jpg images/a/2.jpg images/b/1.jpg images/b/2.jpg",
        {"meta/train.txt": "a/1\nb/1\nb/2\n", "meta/test.txt": "a/2\n"},
        {"train": ["a", "b", "b"], "test": ["a"]},
    ),
    "a table in each class folder": (
        "00/x.ppm 00/y.ppm 01/x.ppm",
        {"00/GT-00.csv": "File;ClassId\nx.ppm;0\ny.ppm;0", "01/GT-01.csv": "File;ClassId\nx.ppm;1"},
        {"train": list("001")},
    ),
    "class folders with a list of their classes": (
        "a/0.jpg a/1.jpg b/0.jpg b/1.jpg",
        {"labels.txt": "0 a\n1 b\n"},
        {"train": list("aabb")},
    ),
    "lists without headers": (
        FLAT,
        {"trainval.txt": "a1 7\nb2 8\n", "test.txt": "c3 8\nd4 7\n"},
        {"train": ["7", "8"], "test": ["8", "7"]},
    ),
    "class folders with captions": (
        FOLDERS,
        {"metadata.csv": table("file_name,text,width", "{id}.jpg,Dog {n},{half}")},
        {"train": sorted(BREEDS)},
    ),
    "class folders that have outgrown their table": (
        f"{FOLDERS} pug/new.jpg",
        {"labels.csv": table("file,label", "{id}.jpg,{breed}")},
        {"train": [*sorted(BREEDS), "pug"]},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    images, tables, expected = LAYOUTS[layout]
    assert contents(load_dataset(make(tmp_path, images, tables), 8)) == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (
            FLAT,
            {"a.csv": table("id,breed,site", "{id},{breed},{half}")},
            "'breed', 'site'.*label_c",
        ),
        (FLAT, {"a.csv": table("id,label,class", "{id},{breed},{half}")}, "'label', 'class'"),
        (FLAT, {"a.csv": table("id,pug,old", "{id},{j},{half}")}, "line 4.*pug and old"),
        (FLAT, {"a.csv": table("id,weight", "{id},{n}.5")}, "no labels among.*weight"),
        (FLAT, {"a.csv": table("id,breed", "x{id},{breed}")}, "No column of .*a.csv.*xa1"),
        (FLAT, {"a.csv": "one,two,label\na1,b2,x\nb2,a1,y\n"}, "'one', 'two'.*image_column"),
        (
            FLAT,
            {"a.csv": "id,label,split\na1,x,train\nb2,y,trian\n"},
            "line 3: 'trian' is no split",
        ),
        (FLAT, {"a.jsonl": '{"image": "a1", "label": ["x", "y"]}'}, "line 1.*not one label"),
        (FLAT, dict.fromkeys(("a.csv", "b.csv"), table("id,dog", "{id},{k}")), r"a\.csv, .*b\.csv"),
        (FLAT, {"train.csv": "id,label\na1,x\nb2,y", "val.csv": "id,label\na1,x"}, "in both"),
        (FLAT, {"train.csv": "id,label\na1,x\nb2,y", "val.csv": "id,label\nc3,z"}, "class 'z'"),
        ("small/a1.jpg large/a1.jpg", {"labels.csv": "id,label\na1,x"}, "large/a1.jpg or .*small"),
        ("train/1.jpg test/2.jpg", {"train.csv": "id,label\n1,x\n2,y"}, "no image with the id 2"),
        (FLAT, {"a.csv": "id,label\na1,pug\nb2,Pug."}, "line 3: 'Pug.' differs from 'pug'"),
        (FLAT, {"a.csv": "id,label\na1,1\nb2,#REF!"}, "line 3: the image has no label"),
        (
            "train/1.jpg test/2.jpg",
            {"labels.csv": "id,label\ntrain/1.jpg,x\ntrain/2.jpg,x"},
            "no image with the id train/2",
        ),
        (
            "train/1.jpg test/2.jpg test/3.jpg",
            {"labels.csv": "id,label\n1,x\n2,x", "sample_submission.csv": "id,label\n2,x\n3,x"},
            "no row for .*test/3",
        ),
        (FOLDERS, {"pug/poses.csv": "id,pose\na1,sits\nc3,runs"}, "'pose', 'folder'"),
        (
            f"{FOLDERS} pug/5.jpg",
            {"labels.csv": "id,label\na1,blurred\nb2,blurred"},
            "'label', 'folder'",
        ),
        (
            "cars/1.jpg dogs/train/a1.jpg dogs/train/b2.jpg",
            {"dogs/train.csv": "id,label\na1,x\nb2,y"},
            "dogs/ has a label table, but cars/",
        ),
        (FOLDERS, {"a.csv": table("id,site", "{id},{half}")}, "'site', 'folder'"),
        (
            FOLDERS,
            {"labels.csv": "id,label\na1,boxer\nb2,boxer\nc3,pug\nd4,boxer"},
            "line 2.*'boxer'.*pug/.*label_column=folder",
        ),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, images, tables, message):
    with pytest.raises(UserError, match=message):
        load_dataset(make(tmp_path, images, tables), 8)


def test_chosen_columns_take_effect(tmp_path):
    text = table("Image ID,twin,breed,site,pug,boxer", "{id},a1,{breed},s{half},{j},{k}")
    make(tmp_path, FLAT, {"a.csv": text})
    assert contents(load_dataset(tmp_path, 8, label_column="site"))["train"] == [
        "s0",
        "s0",
        "s1",
        "s1",
    ]
    assert contents(load_dataset(tmp_path, 8, label_column="pug,boxer")) == TRAIN
    data = load_dataset(tmp_path, 8, image_column="image_id", group_column="site")
    assert contents(data) == TRAIN
    assert np.unique(data.train.groups, return_counts=True)[1].tolist() == [2, 2]
    assert data.train.groups[0] == data.train.groups[1]
    with pytest.raises(UserError, match="duplicate id a1"):
        load_dataset(tmp_path, 8, image_column="twin", label_column="breed")
    for key in ("image_column", "label_column", "group_column"):
        with pytest.raises(UserError, match=f"data.{key} is 'bred'.*Did you mean breed"):
            load_dataset(tmp_path, 8, **{"label_column": "breed", key: "bred"})


@pytest.mark.parametrize("start", ["..", "{root}"])
def test_a_table_may_lead_to_images_elsewhere(tmp_path, start):
    row = start.format(root=tmp_path) + "/images/{id}.jpg,{breed}"
    make(tmp_path, FLAT, {"work/dogs.csv": table("path,breed", row)})
    assert contents(load_dataset(tmp_path / "work/dogs.csv", 8)) == TRAIN


def test_class_folders_with_a_table_of_groups(tmp_path):
    make(tmp_path, FOLDERS, {"patients.csv": table("file,patient", "{id}.jpg,p{half}")})
    data = load_dataset(tmp_path, 8, group_column="patient")
    assert contents(data) == {"train": sorted(BREEDS)}
    assert data.train.groups[0] == data.train.groups[2] != data.train.groups[1]
    assert contents(load_dataset(tmp_path, 8, label_column="folder")) == contents(data)


@pytest.mark.parametrize("key", ["image_column", "label_column", "group_column"])
def test_columns_are_refused_where_there_is_no_table(tmp_path, key):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 8, 8, 3), np.uint8), y=[0, 1])
    for source in ("digits", tmp_path / "a.npz", tree(tmp_path / "photos", *FOLDERS.split())):
        with pytest.raises(UserError, match=f"data.{key}=x is for a label table"):
            load_dataset(source, 8, **{key: "x"})


def test_a_sample_submission_keeps_its_header_and_order(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffEntry, 2024\r\n\r\nkey;0;1\r\nb7;0,5;0,5\r\na3;1;0\r\n")
    found = read_table(tmp_path / "a.csv")
    assert (found.header, found.column(0), found.lines) == (["key", "0", "1"], ["b7", "a3"], [4, 5])


def test_labels_written_as_floats_are_not_taken_for_numbered_files(tmp_path):
    rows = {"labels.csv": table("id,target", "{n},{k}.0")}
    make(tmp_path, "0.png 1.png 2.png 3.png", rows)
    assert contents(load_dataset(tmp_path, 8)) == {"train": ["0", "1", "0", "1"]}
