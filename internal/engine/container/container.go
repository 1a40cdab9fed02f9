// Package container is the provider that runc and gVisor share. It does everything but the few decisions that a
// [Runtime] makes.
//
// A probe examines the machine, and its result is a [Host]. To start a sandbox, the provider fills a [Launch] with an
// OCI spec and a supervisor's plan, lets the Runtime adapt both, and starts the supervisor. The result is a [Sandbox].
// After a crash, a salvage reads the files that a sandbox left in its work directory.
package container

// Options are the settings that both engines have. See the Options of packages gvisor and runc.
type Options struct {
	Binary       string
	Agent        string
	CgroupParent string
}
