// Package pod is the agent's part in a Kubernetes Pod. The Pod has three containers, each with a role:
//
//   - "prepare" runs first, from the agent's own image. It copies the agent into a shared volume, checks that the
//     cluster keeps the Pod from connecting out, takes the Pod's interfaces down, and ends.
//   - "link" also runs from the agent's image. It holds the agent's stream while the host's connections come and go,
//     and makes the TUN device when the agent asks.
//   - "serve" is the agent itself, in the user's image. Unlike the other two, it may not change the network.
//
// The host reaches the link by running the role "connect" in the link's container. Package podconfig has the
// command line of each role.
package pod
