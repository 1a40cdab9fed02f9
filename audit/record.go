// Package audit keeps a signed log of what a sandbox was allowed to do, and verifies such logs.
//
// Package sandbox gives each sandbox a log in a [Store]. Anyone who has an exported
// bundle and the public key can [Verify] the bundle, offline. docs/audit-format.md gives the format.
//
// A log is a file of JSON lines, most of which are records. A run is the part of a log from a sandbox's creation or
// resumption until it ends or pauses. A decision is a record that says whether an action was allowed. Each write ends
// in a seal, which signs the hash of all the lines before it, and whose contents are a [Head]. A bundle is a log that
// ends in a signed last line, so that a verifier can tell that nothing was cut off.
package audit

import "time"

// A Kind is what a [Record] is about. More may be added.
type Kind string

// These are the kinds of [Action], and so of decision.
const (
	Command    Kind = "command"    // starting a command, or attaching to one
	File       Kind = "file"       // reading, writing or changing the guest's files from outside
	Port       Kind = "port"       // a connection into the guest
	Connection Kind = "connection" // a connection out of the guest
	Request    Kind = "request"    // an HTTP request that the gateway could read
	Model      Kind = "model"      // a request that calls a language model
	Secret     Kind = "secret"     // the use of real values, by the request or command that follows
	Mount      Kind = "mount"      // a snapshot, volume, workspace or host directory
	Snapshot   Kind = "snapshot"   // a snapshot, fork or rollback
	Patch      Kind = "patch"      // one changed file that is to leave a workspace
)

// These are the kinds of record that decide nothing.
const (
	Start   Kind = "start"   // a run begins, at creation, on a resume or on an adoption
	Ready   Kind = "ready"   // the sandbox's engine has started, or the sandbox was claimed from a pool
	Policy  Kind = "policy"  // the egress policy from here on
	Setting Kind = "setting" // the limits, lifetime or persistence from here on, and Op says which
	Done    Kind = "done"    // the outcome of the decision that Of names
	Repeat  Kind = "repeat"  // Count more denials like the one that Of names
	Process Kind = "process" // a program that was started in the guest
	Attempt Kind = "attempt" // Count calls to start a program that failed, or could not be reported
	Gap     Kind = "gap"     // something is missing, and Op says why
	End     Kind = "end"     // the run is over
)

// These are the values of Op in a [Gap].
const (
	// Crash says that a writer stopped without closing the log. Outcomes and processes
	// from its last moments may be missing, but no decision is.
	Crash = "crash"
	// Failure says that a record could not be written, and so the sandbox was stopped.
	Failure = "failure"
	// Unobserved says that the engine knows that it did not report some processes.
	Unobserved = "unobserved"
	// Lost says that an earlier log of the same sandbox is absent or damaged.
	Lost = "lost"
	// Unowned says that the sandbox ran on with no owner, and Reason says from when to when.
	Unowned = "unowned"
)

// An Action is something that is to be allowed or denied. Only the fields that suit its Kind are set.
// A guest may have chosen their text, so escape the text before showing it.
type Action struct {
	Kind Kind `json:"kind"`
	// Op is the operation, such as "write" or "fork", or a request's method.
	Op string `json:"op,omitzero"`

	Args []string `json:"args,omitempty"`
	// Env names the variables that a command adds. Their values are not recorded.
	Env  []string `json:"env,omitempty"`
	Dir  string   `json:"dir,omitzero"`
	User string   `json:"user,omitzero"`
	// Process is the id of the command that is attached to.
	Process uint64 `json:"process,omitzero"`

	// Path is the guest's path of a file, a mount or a program, or the path of a URL.
	Path string `json:"path,omitzero"`
	// Source is where Path comes from: its old name, a link's target, or a host path that is copied in or bound.
	Source string `json:"source,omitzero"`
	// Target is the host path that Path is copied or applied to.
	Target string `json:"target,omitzero"`
	// Change says what a patch does to the file, and SHA256 names its new contents.
	Change string `json:"change,omitzero"`
	SHA256 string `json:"sha256,omitzero"`
	// Mode is a file's mode or owner, a bind's access, or a snapshot's kind.
	Mode string `json:"mode,omitzero"`

	Host string `json:"host,omitzero"`
	Port int    `json:"port,omitzero"`
	// Secrets are the names of secrets, never their values.
	Secrets []string `json:"secrets,omitempty"`
	Model   string   `json:"model,omitzero"`

	Snapshot string `json:"snapshot,omitzero"`
	Volume   string `json:"volume,omitzero"`
}

// A Verdict says whether an action was allowed.
type Verdict string

// The verdicts.
const (
	Allowed Verdict = "allowed"
	Denied  Verdict = "denied"
)

// A Record is one entry in a log.
type Record struct {
	// Seq counts from 1. The log sets Seq and Time.
	Seq  int64     `json:"seq"`
	Time time.Time `json:"time"`
	Action
	// Verdict is set in a decision. Reason explains a denial, a gap or an end.
	Verdict Verdict `json:"verdict,omitzero"`
	Reason  string  `json:"reason,omitzero"`
	// Of is the Seq of an earlier record.
	Of    int64 `json:"of,omitzero"`
	Count int64 `json:"count,omitzero"`
	// PID and ParentPID identify a process and its parent in the guest.
	PID       int `json:"pid,omitzero"`
	ParentPID int `json:"parentPid,omitzero"`

	Outcome Outcome `json:"outcome,omitzero"`
	Run     Run     `json:"run,omitzero"`
	Rules   Rules   `json:"rules,omitzero"`
	// Clipped counts the bytes of text that were too many to keep.
	Clipped int `json:"clipped,omitzero"`
}

// An Outcome is how an action ended.
type Outcome struct {
	Error string `json:"error,omitzero"`
	// ExitCode is nil unless a command was seen to exit. Killed names a signal, "timeout" or "out of memory".
	ExitCode *int   `json:"exitCode,omitzero"`
	Killed   string `json:"killed,omitzero"`
	// Process is the id that a command got.
	Process uint64 `json:"process,omitzero"`
	// Status is the status code of an HTTP response.
	Status int `json:"status,omitzero"`
	// Sent counts the bytes that left the guest, and Received those that entered it.
	Sent     int64 `json:"sent,omitzero"`
	Received int64 `json:"received,omitzero"`
	// Model is the language model that answered.
	Model    string `json:"model,omitzero"`
	Tokens   Tokens `json:"tokens,omitzero"`
	Snapshot string `json:"snapshot,omitzero"`
}

// Tokens are what model calls cost.
type Tokens struct {
	// Input includes Cached.
	Input  int64 `json:"input,omitzero"`
	Cached int64 `json:"cached,omitzero"`
	Output int64 `json:"output,omitzero"`
	// Estimated says that the API gave no count for some of the calls.
	Estimated bool `json:"estimated,omitzero"`
}

// A Run describes a sandbox, in a [Start] or a [Ready], or what a [Setting] changes.
type Run struct {
	Sandbox   string `json:"sandbox,omitzero"`
	Name      string `json:"name,omitzero"`
	Namespace string `json:"namespace,omitzero"`
	Provider  string `json:"provider,omitzero"`
	Isolation string `json:"isolation,omitzero"`
	Image     string `json:"image,omitzero"`
	ImageID   string `json:"imageId,omitzero"`
	// Labels and Limits are KEY=VALUE.
	Labels []string `json:"labels,omitempty"`
	Limits []string `json:"limits,omitempty"`
	// Parent is set if this sandbox is a copy of another, and is the head of that sandbox's log.
	Parent  Head    `json:"parent,omitzero"`
	Tracing Tracing `json:"tracing,omitzero"`
}

// Tracing says how far a run's [Process] records can be relied on.
type Tracing struct {
	// Observer is "sentry" or "host", which a guest cannot deceive; "agent", which a guest can deceive; or "nobody".
	Observer string `json:"observer"`
	// Coverage is "complete", "sampled" or "none", and Detail says more.
	Coverage string `json:"coverage"`
	Detail   string `json:"detail,omitzero"`
}

// Rules are an egress policy, as text.
type Rules struct {
	AllowAll bool     `json:"allowAll,omitzero"`
	Allow    []string `json:"allow,omitempty"`
	Deny     []string `json:"deny,omitempty"`
	// Routes are "HOST=ADDRESS", and Secrets are "NAME@RULE".
	Routes  []string `json:"routes,omitempty"`
	Secrets []string `json:"secrets,omitempty"`
	// Options are the policy's other fields that are set, as KEY=VALUE.
	Options []string `json:"options,omitempty"`
}
