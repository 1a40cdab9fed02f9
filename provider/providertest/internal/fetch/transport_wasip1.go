package main

import (
	"net/http"

	"github.com/sandbox/sandbox/wasm/wasmhttp"
)

func init() { http.DefaultTransport = wasmhttp.Transport{} }
