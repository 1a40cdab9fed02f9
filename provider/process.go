package provider

import (
	"context"
	"strconv"
	"time"
)

// Processes runs commands in a sandbox. A process stays known, with the last
// of its output, from Start until Forget. Methods return [ErrNoProcess] for
// a process that is not known.
type Processes interface {
	// Start runs a command, attached from its first byte of output. The
	// context bounds the start only.
	Start(ctx context.Context, cmd Command) (ProcessID, Output, error)
	// Attach reads a process's output from an offset, or from the oldest byte
	// that is still kept.
	Attach(ctx context.Context, id ProcessID, offset int64) (Output, error)
	// List describes the known processes.
	List(ctx context.Context) ([]ProcessInfo, error)

	// Input sends data to a process's standard input, and returns once the process can read the data. It returns
	// [ErrInputClosed] if the input is closed.
	Input(ctx context.Context, id ProcessID, data []byte) error
	// CloseInput closes a process's standard input.
	CloseInput(ctx context.Context, id ProcessID) error
	// Signal sends a signal to a process.
	Signal(ctx context.Context, id ProcessID, sig Signal) error
	// Resize sets the size of a process's terminal.
	Resize(ctx context.Context, id ProcessID, size WindowSize) error

	// Kill ends a running process and all that the process started, and returns once they are gone. The value of
	// timedOut becomes [Exit.TimedOut].
	Kill(ctx context.Context, id ProcessID, timedOut bool) error
	// Forget drops a process that has exited.
	Forget(ctx context.Context, id ProcessID) error
}

// A ProcessID names a command within its sandbox. It is never reused.
type ProcessID uint64

// Command is what to run. Env, Dir and User override the sandbox's own.
type Command struct {
	Args []string
	Env  map[string]string
	Dir  string
	User string
	// Input keeps standard input open. If Input is false, the command reads an empty input.
	Input bool
	// Terminal, if set, runs the command on a terminal of that size.
	Terminal *WindowSize
	// Label is shown in listings.
	Label string
	// OnRestore, if set, is sent to the command whenever a sandbox resumes from memory that holds the command.
	OnRestore Signal
	// Timeout is set only in a sandbox that has [Terms]. The owner kills the command then, and the engine is to do so
	// if there is no owner.
	Timeout time.Duration `cbor:",omitzero"`
	// Shell, if set, makes the command a call to a long-lived shell. The last of Args is then the script, and Dir and
	// User count only if the shell is not running. An engine that has no such shells must refuse it.
	Shell *ShellCall `cbor:",omitzero"`
	// SecretFiles names variables of Env whose values are to be in files instead, which are in no save and last as long
	// as the command. Each variable then holds its file's path. An engine that cannot do that must refuse the command.
	SecretFiles []string `cbor:",omitzero"`
}

// A ShellCall names a long-lived shell.
type ShellCall struct {
	Name string
	// Ends asks for the shell's end, and that of all it started, in place of a script.
	Ends bool
}

// WindowSize is a terminal's size in characters.
type WindowSize struct{ Rows, Cols uint16 }

// ProcessInfo describes a known process.
type ProcessInfo struct {
	ID ProcessID
	// PID is the guest's own number for the process, on engines that have them.
	PID      int
	Args     []string
	Label    string
	Terminal bool
	// Offset is where the output that the process has written so far ends. See [Event.Offset].
	Offset int64 `cbor:",omitzero"`
	// Exit is nil while the process runs.
	Exit *Exit
}

// Output is one reader's view of a process. A process whose reader falls
// behind waits for the reader.
type Output interface {
	// PID returns the same number as [ProcessInfo.PID].
	PID() int
	// Next returns the output in order, and then the exit. An event's Data is valid until the next call.
	Next(ctx context.Context) (Event, error)
	// Close detaches the reader and leaves the process running.
	Close() error
}

// An Event is a piece of output or, when Exit is set, the end of the process.
type Event struct {
	// Offset counts the bytes before this event, in both streams together.
	Offset int64
	Data   []byte
	Stderr bool
	Exit   *Exit
}

// Exit is how a process ended.
type Exit struct {
	// ExitCode is the process's status, or 128 plus the number of Signal.
	ExitCode int `json:"exitCode"`
	// Signal is the signal that killed the process, if any.
	Signal      Signal `json:"signal,omitzero"`
	TimedOut    bool   `json:"timedOut,omitzero"`
	OutOfMemory bool   `json:"outOfMemory,omitzero"`
	// Dir is a long-lived shell's directory after a call. LostShell says that the shell ended and left no state, as
	// when it is killed, so that the next call starts afresh.
	Dir       string `json:"dir,omitzero"`
	LostShell bool   `json:"lostShell,omitzero"`
}

// A Signal has its Linux number, whatever the host's system.
type Signal uint8

// The signals that are commonly sent. Any other can be given by number.
const (
	SIGHUP  Signal = 1
	SIGINT  Signal = 2
	SIGQUIT Signal = 3
	SIGKILL Signal = 9
	SIGUSR1 Signal = 10
	SIGUSR2 Signal = 12
	SIGTERM Signal = 15
	SIGCONT Signal = 18
	SIGSTOP Signal = 19
)

// signalNames is indexed by a signal's Linux number.
var signalNames = [...]string{
	1: "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM",
	"TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF",
	"WINCH", "IO", "PWR", "SYS",
}

// String returns the signal's name, as in "SIGKILL", or its number if it has no name.
func (s Signal) String() string {
	if s == 0 || int(s) >= len(signalNames) {
		return "signal " + strconv.Itoa(int(s))
	}
	return "SIG" + signalNames[s]
}

// Killed returns the Exit of a process that sig ended.
func Killed(sig Signal) Exit { return Exit{ExitCode: 128 + int(sig), Signal: sig} }
