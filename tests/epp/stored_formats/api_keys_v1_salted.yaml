version: 1
keys:
- name: web
  sha256: 76bae0f5cff82d44fc2c590bb1bf5194f3ac993edb0d0c5e776194f1b9aba467
  cache: company
  steer: true
saltSecret: 5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a
