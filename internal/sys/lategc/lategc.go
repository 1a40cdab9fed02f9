// Package lategc puts off a program's first garbage collection, when the program imports it.
//
// The command's packages allocate several megabytes while they are initialized. Go would collect twice before main,
// scan all their variables each time, and free little. That is a quarter of the command's start, and main is too late
// to prevent it. This package imports so little that Go initializes it before the costly ones.
package lategc

import (
	"os"
	"runtime"
	"runtime/debug"
)

// firstPercent makes the first collection come at 32 MiB of heap, in place of 4.
const firstPercent = 800

func init() {
	if os.Getenv("GOGC") != "" {
		return
	}
	usual := debug.SetGCPercent(firstPercent)
	// Nothing refers to the new object, so the first collection frees it. It has a pointer, or Go might keep it in one
	// block with others.
	runtime.AddCleanup(new(*int), func(percent int) { debug.SetGCPercent(percent) }, usual)
}
