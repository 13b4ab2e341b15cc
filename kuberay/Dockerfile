# docker build --file kuberay/Dockerfile --tag YOUR-REGISTRY/raytune-llm .
FROM python:3.11
WORKDIR /raytune-llm
COPY pyproject.toml constraints.txt README.md ./
COPY raytune_llm raytune_llm
COPY jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt '.[bitsandbytes]'
