// Package core tests the root package through its exported API, over fake engines and wasm.
package core
