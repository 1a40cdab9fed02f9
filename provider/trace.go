package provider

// A Sighting is something that an engine saw of the programs that start in a guest.
type Sighting struct {
	Kind SightingKind
	// PID and Parent are the guest's own numbers. These are zero where they are not known.
	PID, Parent int
	UID         *uint32
	Path, Dir   string
	Args        []string
	// Count is that of Attempted or Missed, if it is known. In Started it counts the attempts just before.
	Count int64
}

// A SightingKind says what a [Sighting] is of.
type SightingKind uint8

// The kinds of sighting.
const (
	// Started is a program.
	Started SightingKind = iota
	// Attempted is calls to start one that failed, or whose success could not be reported.
	Attempted
	// Missed is programs that the engine knows it did not see.
	Missed
)

// Tracing says how far an instance's sightings can be relied on. The zero value is that it has none.
type Tracing struct {
	// Observer is "sentry" or "host", which a guest cannot deceive, or "agent", which it can.
	Observer string
	// Coverage is "complete" or "sampled", and Detail says more, in sentences.
	Coverage string
	Detail   string
}
