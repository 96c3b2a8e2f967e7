# HTCL's protocol, which is DomainBed's with SWAD. Other values are the defaults in settings.py.
split:
  rule: domainbed
train:
  batch_size: 32
  batch_per_domain: true
  class_subsets: false
stage1:
  htcl: {class_subsets: false}
for:
  vlcs:  # as in SWAD's experiments
    train: {validate_every: 0.01, swad_threshold: 1.2}
