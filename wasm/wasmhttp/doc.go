// Package wasmhttp gives a Go program that runs on the wasm engine a way out,
// through the sandbox's gateway:
//
//	http.DefaultTransport = wasmhttp.Transport{}
//
// The gateway speaks TLS for it, so it needs no certificates. A command has one
// thread: a request is sent whole before its response is read, and while it
// waits, other goroutines and timers do too.
package wasmhttp
