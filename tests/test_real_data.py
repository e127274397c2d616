"""The whole path on real CIFAR-10 images."""

import csv
import json


def test_a_kaggle_submission_scores_what_evaluate_says(real_data, tmp_path, cli):
    flags = ["--config.train.epochs=3", "--config.train.batch_size=50", "--config.devices=1"]
    flags += [f"--config.data.source={real_data / 'kaggle'}", "--config.data.limit=900"]
    assert cli("--config=small_cnn", f"--workdir={tmp_path}", *flags)[0] == 0
    submission = cli(
        "predict", tmp_path, f"--images={real_data / 'kaggle/test'}", "--format=kaggle"
    )
    ours = list(csv.reader(submission[1].splitlines()))
    answers = list(csv.reader((real_data / "kaggle-answers.csv").read_text().splitlines()))
    assert [row[0] for row in ours] == [row[0] for row in answers]
    right = sum(a == b for a, b in zip(ours[1:], answers[1:], strict=True))

    same_images = f"--data={real_data / 'cifar-10-batches-bin'}"
    scores = json.loads(cli("evaluate", tmp_path, same_images, "--json")[1])
    assert scores["accuracy"] == right / (len(answers) - 1)
    assert scores["accuracy"] > 0.2
