version: 1
keys:
- name: web
  sha256: 76bae0f5cff82d44fc2c590bb1bf5194f3ac993edb0d0c5e776194f1b9aba467
- name: batch
  sha256: d063cb7233c9df5e2c2bb75cbd3305ee2efa33a2812c4984537b2dad1f1a0867
  tenant: shop
  priority: -1
  models:
  - llama
  - qwen
