// Package vmboot takes a virtual machine from its initramfs to a running agent. It loads the kernel's modules, mounts
// the disks that package bootconfig describes, stacks them into overlays, and enters the result as the root.
//
// The first disk is the changes disk: it holds the upper directory of every overlay. In a salvage, the machine runs
// no workload, and only reads the changes disk that an earlier machine left behind.
package vmboot
