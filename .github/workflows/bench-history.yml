name: Benchmark history

on:
  push:
    branches: [main]

permissions:
  contents: write
  pages: write
  id-token: write

# One run at a time adds to the branch and the site.
concurrency: bench-history

env:
  REFIMPL_REQUIRE_TPU_COMPILER: "1"
  # A job that is run again keeps its first upload, and Pages refuses two of one name.
  SITE: site-${{ github.run_attempt }}

jobs:
  history:
    runs-on: ubuntu-latest
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          make bench-history
      # A benchmark that fails also fails the job, but the others' results are published.
      - id: upload
        if: ${{ !cancelled() && hashFiles('.asv/html/info.json') != '' }}
        uses: actions/upload-pages-artifact@v3
        with:
          name: ${{ env.SITE }}
          path: .asv/html
      - id: deploy
        if: ${{ !cancelled() && steps.upload.outcome == 'success' }}
        uses: actions/deploy-pages@v4
        with:
          artifact_name: ${{ env.SITE }}
