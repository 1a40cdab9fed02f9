//go:build linux

package limiter

// A request goes from the Client to Run, as a line of JSON.
type request struct {
	// ID, if not zero, asks for a report with the same ID.
	ID      int
	Memory  *Memory
	Measure bool
	// HasKilled answers a report's WantsKill.
	HasKilled bool `json:"HasShed"`
}

// A report goes from Run to the Client, as a line of JSON.
type report struct {
	ID    int
	Kills int
	Usage Usage
	// WantsKill asks for the agent to kill a process.
	WantsKill bool `json:"Shed"`
	// Ending is set in the report that is sent just before the limiter kills the sandbox.
	Ending killReason
}

// A killReason is why the limiter killed a whole sandbox.
type killReason string

const (
	outOfMemory  killReason = "memory"
	tooManyTasks killReason = "tasks"
)
