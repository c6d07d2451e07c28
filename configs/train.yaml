defaults:
  - _self_
  - recipe: lm
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

seed: 0
output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
overwrite: false  # Whether to write over a run that is in output_dir.
resume: null  # A checkpoint to go on from.

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${moe.expanduser:${output_dir}}
  help:
    template: |
      moe-train [GROUP=CHOICE ...] [KEY=VALUE ...] trains a Mixture-of-Experts model.

        moe-train data.path=book.txt                 a language model, on a file, a folder or JSON Lines
        moe-train model=small data=gpt2 ...          a larger one, with a Hugging Face tokenizer
        moe-train recipe=finetune model.name=NAME    a transformers model, sparse or upcycled
        moe-train recipe=vision data.path=DIR        an image classifier, on DIR/CLASS/IMAGE or on digits
        moe-train recipe=translation data.path=DIR   parallel text, with fairseq
        moe-train resume=DIR                         go on after Ctrl-C, SIGTERM or a crash
        moe-train init_from=DIR data.path=more.txt   a second stage, from that run's weights
        moe-train --multirun model.top_k=1,2         a run for each value, in OUTPUT_DIR/0, 1, ...
        moe-train --config-dir DIR model=mine        with your own DIR/model/mine.yaml
        moe-train recipe=NAME --help                 that recipe's keys

      Quote a value with brackets, commas or umlauts twice: "data.path='Bücher (1).txt'"
      docs/recipes.md explains every key, and --hydra-help lists Hydra's own flags.

      == Groups (fairseq's is for fairseq-hydra-train) ==

      $APP_CONFIG_GROUPS
      == Keys, with the values that this command would use ==

      $CONFIG
