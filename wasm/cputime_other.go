//go:build !unix

package wasm

import "time"

var processStart = time.Now()

// processorTime goes by the clock, since a worker computes for all of its life.
func processorTime() time.Duration { return time.Since(processStart) }
