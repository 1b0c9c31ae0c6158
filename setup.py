"""The package's metadata. The folders that users edit stay at the top of the checkout, and ship inside the package."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
SHIPPED = ("ds_configs", "recipes", "slurm", "sweeps")
ADAPTERS = ["peft>=0.18"]
ONNX = ["onnx", "onnxruntime", "onnxscript"]
DOCUMENTS = ["lxml", "mammoth>=1.10", "pdf_oxide>=0.3.70,<0.4", "pypdfium2>=5", "roman"]
DENSE = ["lancedb>=0.25", "sentence-transformers>=5"]
GENERATE = ["openai>=2"]
SERVE = ["fastapi", "uvicorn"]

setup(
    name="mrc-ds",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "mrc_ds/__init__.py").read_text())[0],
    description="Train extractive reading-comprehension models (ESPReader, XLRC) with DeepSpeed and Slurm",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["mrc_ds*"]), "mrc_ds.sample", *(f"mrc_ds.shipped.{name}" for name in SHIPPED)],
    package_dir={"mrc_ds": "mrc_ds", **{f"mrc_ds.shipped.{name}": name for name in SHIPPED}},
    package_data={"": ["*.cu", "*.html", "*.json", "*.md", "*.sh", "**/*.yaml", "documents/**/*", "py.typed"]},
    include_package_data=False,
    entry_points={"console_scripts": ["mrc-ds = mrc_ds.cli:main"]},
    install_requires=[
        # We use a few private names of the first four, so each has an upper bound.
        "torch>=2.11,<2.15",
        "deepspeed>=0.20.4,<0.21",
        "wandb>=0.32,<0.33",
        "datasets>=4,<6",
        "transformers>=5.17,<6",
        "wandb-workspaces>=0.4.14,<0.5",
        "sentencepiece",
        "babel",
        "fire>=0.7,<0.8",
        "chardet>=7.7",
        "cn2an",
        "cuda-core>=1; sys_platform == 'linux'",  # a CUDA build of torch brings NVRTC and the bindings
        "huggingface-hub",
        "jinja2",
        "langcodes[data]",
        "ninja",
        "nltk>=3.9",
        "numpy",
        "openpyxl>=3.1,<3.2",  # we use its sheet parser, which is private
        "plotly>=6",
        "pooch>=1.8",
        "protobuf",
        "psutil",
        "pyarrow",
        "pyyaml",
        "regex",
        "sacremoses",  # for Marian
        "safetensors>=0.8",
        "scipy>=1.15",
        "sentencex>=1",
        "tabulate",
        "tantivy>=0.25,<1",
        "tenacity",
        "text2num>=3",
        "tokenizers",
        "tqdm",
        "xxhash",
    ],
    extras_require={
        "adapters": ADAPTERS,
        "dense": DENSE,
        "documents": DOCUMENTS,
        "generate": GENERATE,
        "onnx": ONNX,
        "serve": SERVE,
        "dev": [
            *ADAPTERS,
            *DENSE,
            *GENERATE,
            *DOCUMENTS,
            *ONNX,
            *SERVE,
            *("accelerate", "build", "covertable>=3.2,<4", "import-linter", "markdown-it-py", "mypy", "pandas"),
            *(
                "bm25s",
                "haystack-ai",
                "langchain-core",
                "playwright",
                "pytest",
                "python-docx",
                "pytest-xdist",
                "ruff",
                "sacrebleu",
                "types-PyYAML",
                "types-tabulate",
            ),
        ],
    },
)
