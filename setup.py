from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ("configs", "preprocessing", "serving", "trainer")

setup(
    name="hearsay-recommender",
    version="0.4.0",
    description="Recommenders that learn from clicks and what surrounds them, from raw tables to TF Serving",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    # TensorFlow and Beam have no build for 3.15. Without the upper bound, pip reports only a dependency conflict.
    python_requires=">=3.14,<3.15",
    packages=find_packages(include=[f"{name}*" for name in PACKAGES]),
    package_data={"configs": ["presets/*.yaml"], "trainer.report": ["page.html"]},
    install_requires=[
        # TF Serving's newest release is 2.21. A test checks that the exported ops have 2.21's definitions.
        "tensorflow==2.22.*",
        "tensorflow-serving-api==2.21.*",
        "tensorflow-text==2.22.*",
        "tf-keras==2.22.*",
        "tensorflow-gnn==1.0.3",
        "tensorflow-recommenders==0.7.7",
        "apache-beam==2.79.*",
        # Each lower bound is the release series that the tests run with.
        "google-crc32c>=1.9",
        "grpcio>=1.86",
        "httptools>=0.9",
        "jinja2>=3.1",
        "matplotlib>=3.11",
        "numpy>=2.5",
        "optuna>=5.1",
        "orjson>=3.13",
        "packaging>=26.4",
        "pillow>=13.1",
        "prometheus-client>=0.27",
        "protobuf>=7.37",
        "pyarrow>=26.0",
        "pydantic>=2.14",
        "python-dateutil>=2.9",
        "pyyaml>=6.0",
        "rich>=15.0",
        "scipy>=1.18",
        "tensorboard>=2.22",
        "urllib3>=2.8",
        "uvicorn>=0.59",
        "uvloop>=0.24",
    ],
    extras_require={
        "gcp": ["apache-beam[gcp]"],
        "gpu": ["tensorflow[and-cuda]"],
        "dask": ["apache-beam[dask]"],
        "dev": [
            "apache-beam[dask]",
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-python-dateutil",
            "types-PyYAML",
            "uv",  # Installs the benchmark peers.
        ],
    },
)
