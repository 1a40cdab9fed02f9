// Package container is what runc and gVisor share: everything but the few
// decisions that a [Runtime] makes.
package container

// Options are those that both engines have.
type Options struct {
	Binary       string
	Agent        string
	CgroupParent string
}
