"""audit.html: an audit's findings, with their pictures."""

import numpy as np

from cifar_jax.analysis.audit import Audit, Picture
from cifar_jax.reports.document import inline, render
from cifar_jax.reports.tiles import strip_png

MOST_SHOWN = {"label": 140, "duplicate": 60, "outlier": 70, "unreadable": 200}


def audit_page(audit: Audit, *, source: str, backbone: str) -> bytes:
    def tiles(*pictures: Picture) -> str:
        return inline(strip_png(audit.images.take(np.array([one.place for one in pictures]))))

    copies = audit.findings["duplicate"]
    across = [one for one in copies if one.picture.split != one.twin.split]
    within = [one for one in copies if one.picture.split == one.twin.split]
    return render(
        "audit.html",
        title=f"Audit of {source}",
        audit=audit,
        backbone=backbone,
        across=across,
        within=within,
        tiles=tiles,
        most=MOST_SHOWN,
    )
