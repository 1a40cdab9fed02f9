// Package procwatch reports the programs that start below one process, for a guest
// whose kernel is Linux. It takes the kernel's process events where it can have
// them, and otherwise looks at intervals. Details come from /proc, if they are still there.
package procwatch

import (
	"fmt"
	"time"

	"github.com/sandbox/sandbox/provider"
)

const sampleInterval = 200 * time.Millisecond

// Describe says what a watcher's reports are worth.
func Describe(observer string, isSampling bool) provider.Tracing {
	if isSampling {
		return provider.Tracing{Observer: observer, Coverage: "sampled", Detail: fmt.Sprintf(
			"Processes are listed every %v, so shorter ones are missed. A program can change the arguments that it shows.", sampleInterval)}
	}
	return provider.Tracing{Observer: observer, Coverage: "complete", Detail: "The kernel reports each execve, and a gap marks any that were dropped. " +
		"Details are read just afterwards, so a program may have changed them, or gone."}
}
