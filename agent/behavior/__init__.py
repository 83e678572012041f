"""The actor and the critic, trained in imagination."""
