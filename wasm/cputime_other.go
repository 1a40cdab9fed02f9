//go:build !unix

package wasm

import "time"

var processStart = time.Now()

// processorTime returns the time since the process started, since a worker computes for all of its life.
func processorTime() time.Duration { return time.Since(processStart) }
