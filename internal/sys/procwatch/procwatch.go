// Package procwatch reports the programs that start below one process, for a guest whose kernel is Linux. A [Watcher]
// takes the kernel's process events where it can have them, and otherwise lists the processes at intervals, which is
// called sampling. Details come from /proc, if the process is still there.
package procwatch

import (
	"fmt"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// sampleInterval is the time between two listings by a watcher that samples.
const sampleInterval = 200 * time.Millisecond

// Describe says, for the audit log, how complete a watcher's reports are.
func Describe(observer string, isSampling bool) provider.Tracing {
	if isSampling {
		detail := fmt.Sprintf("Processes are listed every %v, so shorter ones are missed. "+
			"A program can change the arguments that it shows.", sampleInterval)
		return provider.Tracing{Observer: observer, Coverage: "sampled", Detail: detail}
	}
	const detail = "The kernel reports each execve, and a gap marks any that were dropped. " +
		"Details are read just afterwards, so a program may have changed them, or gone."
	return provider.Tracing{Observer: observer, Coverage: "complete", Detail: detail}
}
