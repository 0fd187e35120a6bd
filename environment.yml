# Linux, with software Vulkan so that webgpu runs without a GPU. Elsewhere, drop the two Vulkan lines.
name: studykit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12  # 3.11 works too, but with its numpy every process takes half a second to import ml_dtypes
  - pip
  - mesa-lavapipe
  - libvulkan-loader
  - pip:
      - -e .[all,dev]
