FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY schemas schemas
COPY storage storage
COPY library library
COPY app app
RUN python -m venv /opt/treevault \
    && /opt/treevault/bin/pip install --no-cache-dir ".[s3,postgres]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin treevault \
    && install -d -o treevault -g treevault -m 0700 /data
COPY --from=build /opt/treevault /opt/treevault
ENV PATH=/opt/treevault/bin:$PATH TREEVAULT_DATA=/data
USER 10001
VOLUME /data
EXPOSE 8700
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-m", "treevault_app.server.healthcheck", "8700"]
ENTRYPOINT ["treevault"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8700"]
