// Package wasmhttp gives a Go program that runs on the wasm engine a way out, through the sandbox's gateway:
//
//	http.DefaultTransport = wasmhttp.Transport{}
//
// The gateway speaks TLS for the program, which therefore needs no certificates. A command has one thread: a
// request is sent whole before its response is read, and while a request waits, other goroutines and timers
// wait too.
package wasmhttp
