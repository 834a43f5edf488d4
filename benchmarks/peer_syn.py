"""ANTsPy's SyN with its defaults, in the peers' environment: SUBJECT_BRAIN TEMPLATE_BRAIN TEMPLATE_LABELS OUT."""

import json
import sys
import time

import ants

if __name__ == "__main__":
    subject, template, labels = map(ants.image_read, sys.argv[1:4])
    start = time.process_time()
    transforms = ants.registration(subject, template, "SyN", outprefix=f"{sys.argv[4]}-")["fwdtransforms"]
    seconds = time.process_time() - start
    ants.image_write(ants.apply_transforms(subject, labels, transforms, "nearestNeighbor"), sys.argv[4])
    print(json.dumps({"core_seconds": seconds}))
