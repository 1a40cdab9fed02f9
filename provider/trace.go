package provider

// A Sighting is an engine's report about programs that start in a guest.
type Sighting struct {
	Kind SightingKind
	// PID and Parent are process ids in the guest. These fields and the next ones are zero if they are not known.
	PID, Parent int
	UID         *uint32
	Path, Dir   string
	Args        []string
	// Count is the number of calls or programs in an Attempted or Missed sighting, if that is known. In a Started
	// sighting, Count is the number of attempts that came just before the start.
	Count int64
}

// A SightingKind says what a [Sighting] is of.
type SightingKind uint8

// The kinds of sighting.
const (
	// Started reports a program that has started.
	Started SightingKind = iota
	// Attempted reports calls to start a program that failed, or whose success could not be reported.
	Attempted
	// Missed reports that programs started which the engine did not see.
	Missed
)

// Tracing says how far an instance's sightings can be relied on. The zero value means that the instance reports no
// sightings.
type Tracing struct {
	// Observer is "sentry" or "host", which a guest cannot deceive, or "agent", which a guest can deceive.
	Observer string
	// Coverage is "complete" or "sampled", and Detail says more, in sentences.
	Coverage string
	Detail   string
}
