site_name: imagine_jax
theme:
  name: mkdocs
  highlightjs: false # It would load from a CDN.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Parse the source, so that the build imports no JAX.
            filters: ["!^_", "^__call__$"]
            members_order: source
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - tutorial.md
  - forward_model_tutorial.md
  - Recipes:
      - recipes/inpaint.md
      - recipes/intrinsic.md
      - recipes/layers.md
      - recipes/superres.md
      - recipes/upsample.md
      - recipes/denoise.md
      - recipes/denoise_mesh.md
      - recipes/segment.md
      - recipes/crf.md
      - recipes/propagate.md
      - recipes/sample.md
      - recipes/consensus.md
  - How-to:
      - how-to/training.md
      - how-to/paired.md
      - how-to/evaluation.md
      - how-to/files.md
      - how-to/python.md
      - how-to/tasks.md
      - how-to/networks.md
      - how-to/uncertainty.md
      - how-to/export.md
      - how-to/data.md
      - how-to/pods.md
      - how-to/pydensecrf.md
  - Reference:
      - reference/file_formats.md
      - reference/labels.md
      - reference/formats.md
      - reference/cache.md
      - reference/backbone.md
      - reference/bilateral.md
      - reference/sampling.md
      - reference/messages.md
      - reference/method.md
      - reference/sources.md
  - API reference:
      - reference/api/index.md
      - reference/api/imagine_jax.md
      - reference/api/imagine_jax.imagination.md
      - reference/api/imagine_jax.patches.md
      - reference/api/imagine_jax.bilateral.md
      - reference/api/imagine_jax.sampling.md
      - reference/api/imagine_jax.messages.md
      - reference/api/imagine_jax.dinov2.md
      - reference/api/building_blocks.md
      - reference/api/recipe_types.md
  - Results:
      - results/index.md
      - results/inpaint.md
      - results/intrinsic.md
      - results/layers.md
      - results/superres.md
      - results/forward_models.md
      - results/uncertainty.md
      - results/adaptation.md
      - results/upsample.md
      - results/denoise.md
      - results/denoise_mesh.md
      - results/segment.md
      - results/crf.md
      - results/propagate.md
      - results/bilateral_networks.md
      - results/sample.md
      - results/consensus.md
      - results/backbone.md
      - results/speed.md
      - results/scaling.md
      - results/accelerators.md
  - Development:
      - architecture.md
