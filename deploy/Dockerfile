# From the repository's root: docker build --file deploy/Dockerfile --tag inference-picker:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY routing routing
COPY epp epp
COPY loadtest loadtest
RUN python -m venv /opt/epp && /opt/epp/bin/pip install --no-cache-dir --constraint requirements.lock .

# Not distroless: KServe's preStop hook runs /bin/sleep.
FROM python:3.11-slim
COPY --from=build /opt/epp /opt/epp
# KServe's command is /app/epp. The base image has no bytecode, and on a read-only root every start would compile it.
RUN mkdir /app && ln -s /opt/epp/bin/epp /app/epp && python -m compileall -q -x '/tests?/' /usr/local/lib/python3.11
ENV PATH=/opt/epp/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 9002 9003 9090
ENTRYPOINT ["/app/epp"]
